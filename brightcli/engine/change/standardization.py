"""The conversion of pixel values to units of the scene's contrast."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Block, Mask
from brightcli.engine.change.statistics import (
    compute_mean_square,
    compute_median,
    compute_quantiles,
    multiply_channels,
)
from brightcli.structures import internal_dataclass

# Standardized values are limited to this magnitude, so that squares of squares fit in float32.
MAX_MAGNITUDE = 1e4


@internal_dataclass
class StandardizationParameters:
    """Constants of the standardization.

    Attributes:
        winsorized_fraction: The contrast ignores the magnitude of this fraction of values at each end.
        min_clipped_count: An extreme value that occurs at least this often is a clipping limit.
        speckle_noise_ratio: Noise is speckle if it exceeds this fraction of the intensity...
        speckle_exponent: ...and grows at least with this power of the intensity.
        speckle_knee: Speckled values are compressed logarithmically above this fraction of their mean.
        max_channel_count: Images with more channels are compared by...
        component_count: ...this many principal components, and the norm of the remainder.
    """

    winsorized_fraction: float = 0.005
    min_clipped_count: int = 9
    speckle_noise_ratio: float = 0.11
    speckle_exponent: float = 0.7
    speckle_knee: float = 0.2
    max_channel_count: int = 12
    component_count: int = 7


class Clipping(NamedTuple):
    """Masks [C, Z, Y, X] of the values that are only an upper or a lower bound of the true value."""

    at_minimum: Mask
    at_maximum: Mask


@internal_dataclass
class Standardizer:
    """Maps each channel of one image to median 0 and contrast 1. All arrays have the shape [C].

    Attributes:
        center: The median, after compression.
        contrast: The winsorized standard deviation, after compression.
        knee: The value above which speckled intensities are compressed by asinh; None without speckle.
        step: The quantization step of the stored values; 0 if they are continuous.
        minimum: The lower clipping limit, or -inf.
        maximum: The upper clipping limit, or inf.
        axes: [K, C]: the orthonormal axes of `project`, or None to keep the channels.
    """

    center: Array
    contrast: Array
    knee: Array | None
    step: Array
    minimum: Array
    maximum: Array
    axes: Array | None = None

    @classmethod
    def fit(
        cls, values: Array, points: Array, is_speckled: bool, parameters: StandardizationParameters
    ) -> Standardizer:
        """Fit to all sampled `values` [C, M] and to the training `points` [C, N] among them."""
        points = points.astype(np.float64)
        limits = []
        for extremes, unlimited in ((values.min(axis=1), -np.inf), (values.max(axis=1), np.inf)):
            counts = np.count_nonzero(values == extremes[:, None], axis=1)
            limits.append(np.where(counts >= parameters.min_clipped_count, extremes, np.float64(unlimited)))
        knee = None
        if is_speckled and points.min() >= 0 and points.any():
            knee = parameters.speckle_knee * np.maximum(points.mean(axis=1), 1e-3 * points.mean())
        ones = np.ones(len(values))
        compression = cls(0 * ones, ones, knee, _estimate_steps(points), *limits)
        center = compute_quantiles(compression.compress(points), [0.5])[:, 0]
        centered = replace(compression, center=center)
        return replace(centered, contrast=centered.measure_contrast(points, None, parameters))

    def measure_contrast(
        self, points: Array, weights: Array | None, parameters: StandardizationParameters
    ) -> Array:
        """Return the contrast of the stored values `points` [C, N]; at least one quantization step."""
        values = self.compress(points.astype(np.float64)) - self.center[:, None]
        fraction = parameters.winsorized_fraction
        low, lower, upper, high = compute_quantiles(values, [fraction, 0.1, 0.9, 1 - fraction]).T
        # A fill value can cover more than the winsorized fraction.
        limit = np.where(upper > lower, 100 * (upper - lower), np.inf)
        values = values.clip(np.maximum(low, -limit)[:, None], np.minimum(high, limit)[:, None])
        values -= np.average(values, axis=1, weights=weights, keepdims=True)
        deviation = np.sqrt(np.average(values * values, axis=1, weights=weights))
        contrast = np.maximum(deviation, np.maximum(self.step, 1e-7 * np.abs(self.center)))
        return np.asarray(np.where(deviation > 0, contrast, contrast.max() or 1.0))

    @property
    def quantization_variance(self) -> float:
        """The variance of the rounding error, in standardized units."""
        return float(np.mean(np.square(self.step / self.contrast))) / 12

    def compute_median_slopes(self) -> Array:
        """Return the standardized and projected size of a unit step in all channels, at the median."""
        stretch = 1 if self.knee is None else np.cosh(self.center / self.knee)
        return self.project(1 / (self.contrast * stretch))

    def compress(self, values: Array) -> Array:
        """Return stored `values` [C, ...] on the scale on which speckle is additive."""
        if self.knee is None:
            return values
        knee = _expand(self.knee, values)
        return np.asarray(knee * np.arcsinh(values / knee))

    def standardize(self, block: Block) -> Array:
        """Return the float32 values of `block`. Those of invalid pixels are finite but meaningless."""
        values = self.compress(block.fill_invalid(0) if block.data.dtype.kind == "f" else block.data)
        dtype = np.result_type(values.dtype, np.float32)
        with np.errstate(over="ignore"):
            result = np.subtract(values, _expand(self.center, values), dtype=dtype)
            result *= _expand(1 / self.contrast, result)
        if values.dtype.itemsize > 2 or self._exceeds_range:
            result.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=result)
        return np.ascontiguousarray(result, np.float32)

    @property
    def projection_gain(self) -> float:
        """The factor on the components by which `project` preserves the mean square of the channels."""
        return 1.0 if self.axes is None else math.sqrt((len(self.axes) + 1) / len(self.center))

    def project(self, values: Array) -> Array:
        """Return the components of standardized `values` [C, ...] on `axes`, and the remainder's norm."""
        if self.axes is None:
            return values
        components = multiply_channels(self.axes, values)
        square = len(values) * compute_mean_square(values) - len(components) * compute_mean_square(components)
        return np.asarray(
            np.concatenate([components, np.sqrt(square.clip(0, np.inf))[None]]) * self.projection_gain
        )

    @cached_property
    def _exceeds_range(self) -> bool:
        return bool(self.contrast.min() * MAX_MAGNITUDE < 1 << 16)

    def restore_difference(self, values: Array, residuals: Array) -> Array:
        """Return in stored units the difference between standardized `values` and `values - residuals`."""
        contrast = _expand(self.contrast, residuals)
        if self.knee is None:
            return np.asarray(residuals * contrast)
        knee = _expand(self.knee, values)
        observed = values * contrast + _expand(self.center, values)
        predicted = observed - residuals * contrast
        return np.asarray(knee * (np.sinh(observed / knee) - np.sinh(np.clip(predicted / knee, -40, 40))))

    def find_clipping(self, block: Block) -> Clipping | None:
        """Return the clipped values of `block`, or None if it has none."""
        limits = np.array([self.minimum, self.maximum])
        if self.axes is not None or not np.isfinite(limits).any():
            return None
        masks = [np.zeros(block.data.shape, bool) for _ in limits]
        for mask, channel_limits in zip(masks, limits, strict=True):
            for channel in np.flatnonzero(np.isfinite(channel_limits)):
                np.equal(
                    block.data[channel], block.data.dtype.type(channel_limits[channel]), out=mask[channel]
                )
        return Clipping(*masks) if masks[0].any() or masks[1].any() else None


def _expand(per_channel: Array, like: Array) -> Array:
    dtype = np.result_type(like.dtype, np.float32)
    return per_channel.astype(dtype).reshape(-1, *[1] * (like.ndim - 1))


def _estimate_steps(points: Array) -> Array:
    """Return for each channel the spacing of the lattice on which all `points` lie, or 0 if there is none."""
    steps = np.zeros(len(points))
    for channel, ranked in enumerate(np.sort(points)):
        gaps = np.diff(ranked)
        gaps = gaps[gaps > 0]
        is_integer = np.array_equal(ranked, np.rint(ranked))
        if len(gaps) >= 16 and 4 * len(gaps) < len(ranked) and compute_median(gaps) < 1.01 * gaps.min():
            steps[channel] = gaps.min()
        elif is_integer:
            steps[channel] = 1
    return steps


def find_principal_axes(values: Array, count: int) -> Array:
    """Return `count` orthonormal axes for `values` [C, N]: the channel mean, then principal components."""
    differences = values - values.mean(axis=0)
    mean_axis = np.full((len(values), 1), len(values) ** -0.5)
    _, axes = np.linalg.eigh((differences @ differences.T).astype(np.float64))
    return np.asarray(np.linalg.qr(np.hstack([mean_axis, axes[:, :-count:-1]])).Q.T, np.float32)


def has_speckle(neighborhoods: Array, parameters: StandardizationParameters) -> bool:
    """Return whether the noise within `neighborhoods` [C, K, N] is strong and proportional to intensity."""
    neighborhoods = neighborhoods.mean(axis=0, dtype=np.float64)
    means = neighborhoods.mean(axis=0)
    deviations = np.abs(neighborhoods[len(neighborhoods) // 2] - means)[means > 0]
    means = means[means > 0]
    if (
        len(means) < 100
        or neighborhoods.min() < 0
        or compute_median(deviations / means) < parameters.speckle_noise_ratio
    ):
        return False
    if len(set(neighborhoods[0].tolist())) < 16:  # Dense print has no continuum of levels.
        return False
    dark, bright = np.array_split(np.argsort(means), 2)
    noise_ratio = compute_median(deviations[bright]) / (compute_median(deviations[dark]) + 1e-300)
    intensity_ratio = compute_median(means[bright]) / compute_median(means[dark])
    return bool(intensity_ratio > 1.5 and noise_ratio > intensity_ratio**parameters.speckle_exponent)
