"""The method "contrast": matches the mean and standard deviation of the signal, without noise or outliers.

Noise is independent between pixels, so the covariance of each pixel with its neighbors is the variance of
the signal alone. It does not depend on where the signal is, so the content may move.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Mask, sample_patches
from brightcli.engine.normalization.moments import Line
from brightcli.engine.normalization.order_statistics import compute_quantile
from brightcli.engine.normalization.pair_statistics import PairLimits
from brightcli.engine.normalization.selection import PairedPixels, PairSelector
from brightcli.structures import internal_dataclass


@internal_dataclass
class ContrastParameters:
    """The tuning constants of contrast measurement.

    Attributes:
        max_value_count: A larger image is measured on a sample of patches with this many values.
        neighborhood_sigma: The standard deviation of the Gaussian weights of the neighbors, in pixels.
        noise_quantile: The noise amplitude is this quantile of the distance from the 3 x 3 median.
        foreground_threshold: A pixel is foreground if its 3 x 3 median is this many noise amplitudes from
            the median of the image.
        outlier_fraction: The signal amplitude is exceeded by this fraction of the foreground.
        max_amplitude_ratio: Values are winsorized at this multiple of the signal or noise amplitude.
        min_z_score: An image with a less significant signal variance is indistinguishable from noise.
    """

    max_value_count: int = 1 << 21
    neighborhood_sigma: float = 3
    noise_quantile: float = 0.95
    foreground_threshold: float = 1.5
    outlier_fraction: float = 0.05
    max_amplitude_ratio: float = 2
    min_z_score: float = 5


class Contrast(NamedTuple):
    """The signal of one channel.

    Attributes:
        mean: Its mean.
        std: Its standard deviation at the scale of the neighborhood; 0 if it is not significant.
        total_std: The standard deviation including noise; 0 only for a constant or empty channel.
        is_distinct: Whether it is so significant that a similar image cannot fail the test by chance.
    """

    mean: float = 0.0
    std: float = 0.0
    total_std: float = 0.0
    is_distinct: bool = False


class ContrastPair(NamedTuple):
    """The contrast of one channel in the image (x) and the reference (y)."""

    x: Contrast
    y: Contrast

    @property
    def has_blank_image(self) -> bool:
        """Whether one image has a distinct signal and the other has only noise."""
        return (self.x.is_distinct and not self.y.std) or (self.y.is_distinct and not self.x.std)

    def fit_line(self) -> Line | None:
        """Return the line that matches the signals, or None if either is not significant."""
        if not (self.x.std and self.y.std):
            return None
        gain = self.y.std / self.x.std
        return Line(gain, self.y.mean - gain * self.x.mean)


def measure_contrast_pairs(
    selector: PairSelector, limits: Sequence[PairLimits], parameters: ContrastParameters
) -> list[ContrastPair]:
    """Return the contrast of each channel in both images, over the usable pixels within `limits`."""
    pairs = []
    for (pixels, width), channel_limits in zip(_iter_samples(selector, parameters), limits, strict=True):
        pixels = pixels.mask_clipped(*channel_limits)
        pairs.append(ContrastPair(*_measure_images([pixels.x, pixels.y], pixels, width, parameters)))
    return pairs


def measure_contrasts(selector: PairSelector, parameters: ContrastParameters) -> list[Contrast]:
    """Return the contrast of each channel of `selector.image`, over the usable pixels."""
    return [
        _measure_images([pixels.x], pixels, width, parameters)[0]
        for pixels, width in _iter_samples(selector, parameters)
    ]


def _iter_samples(
    selector: PairSelector, parameters: ContrastParameters
) -> Iterator[tuple[PairedPixels, int]]:
    """Yield the flattened sample of each channel, and the length of its rows."""
    budget = parameters.max_value_count // selector.image.channel_count
    blocks = sample_patches(*selector.sources, budget=budget)
    for pixels in selector.iter_channels(*blocks):
        yield pixels, blocks[0].data.shape[-1]


def _measure_images(
    images: Sequence[Array], pixels: PairedPixels, width: int, parameters: ContrastParameters
) -> list[Contrast]:
    """Measure the flattened `images` with the weights of `pixels`. All are winsorized at the same rank."""
    weights = np.ones(len(pixels.x), np.float32) if pixels.weights is None else pixels.weights
    if pixels.usable is not None:
        weights = np.where(pixels.usable, weights, 0)
    if not weights.any():
        return [Contrast()] * len(images)
    weights = (weights / weights.max()).astype(np.float32).reshape(-1, width)
    # Removing empty rows and columns makes the pixels of one color of a Bayer mosaic adjacent.
    rows, columns = weights.any(axis=1), weights.any(axis=0)

    def drop_empty_lines(values: Array) -> Array:
        return values.reshape(-1, width).compress(rows, axis=0).compress(columns, axis=1)

    weights = drop_empty_lines(weights)
    planes = [_CenteredPlane(drop_empty_lines(image), weights > 0, parameters) for image in images]
    outlier_count = int(parameters.outlier_fraction * max(plane.foreground_count for plane in planes))
    return [plane.measure_signal(weights, outlier_count) for plane in planes]


class _CenteredPlane:
    """A 2-D image minus its median, in units of its largest deviation, and 0 outside `usable`."""

    def __init__(self, values: Array, usable: Mask, parameters: ContrastParameters) -> None:
        import cv2

        self._parameters = parameters
        self._median = compute_quantile(values[usable], 0.5)
        deviations = np.where(usable, np.subtract(values, self._median, dtype=np.float64), 0)
        self._unit = float(np.abs(deviations).max())
        self._values = (deviations / (self._unit or 1)).astype(np.float32)
        filtered = cv2.medianBlur(self._values, 3)
        noise = np.abs(self._values - filtered)
        self._noise_amplitude = compute_quantile(noise[usable], parameters.noise_quantile)
        self._sorted_signal = np.sort(filtered[usable])
        is_foreground = np.abs(self._sorted_signal) > parameters.foreground_threshold * self._noise_amplitude
        self.foreground_count = int(np.count_nonzero(is_foreground))

    def measure_signal(self, weights: Array, outlier_count: int) -> Contrast:
        """Return the contrast, with the influence of `outlier_count` pixels at each end bounded."""
        import cv2

        parameters = self._parameters
        amplitudes = -self._sorted_signal[outlier_count], self._sorted_signal[-1 - outlier_count]
        low, high = parameters.max_amplitude_ratio * np.maximum(amplitudes, self._noise_amplitude)
        values = self._values.clip(-low, high) if low or high else self._values
        total_weight = float(weights.sum(dtype=np.float64))
        mean = _sum_products(values, weights) / total_weight
        values = values - np.float32(mean)
        weighted = values * weights
        variance = _sum_products(weighted, values) / total_weight

        radius = math.ceil(2.5 * parameters.neighborhood_sigma)
        kernel = cv2.getGaussianKernel(2 * radius + 1, parameters.neighborhood_sigma, cv2.CV_32F)

        def sum_neighbor_products(image: Array) -> float:
            neighbors = cv2.sepFilter2D(image, -1, kernel, kernel, borderType=cv2.BORDER_CONSTANT)
            neighbors -= kernel[radius, 0] ** 2 * image
            return _sum_products(image, neighbors)

        pair_weight = sum_neighbor_products(weights)
        covariance = sum_neighbor_products(weighted) / pair_weight if pair_weight > 0 else 0.0
        independent_pair_count = max(pair_weight, 0) / (2 * _sum_products(kernel, kernel) ** 2)
        z_score = covariance / variance * math.sqrt(independent_pair_count) if variance > 0 else 0.0
        return Contrast(
            mean=self._median + self._unit * mean,
            std=self._unit * math.sqrt(covariance) if z_score > parameters.min_z_score else 0.0,
            total_std=self._unit * math.sqrt(variance),
            is_distinct=z_score > 2 * parameters.min_z_score,
        )


def _sum_products(first: Array, second: Array) -> float:
    products = first * second
    return float(products.sum(dtype=np.float64))
