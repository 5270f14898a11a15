"""The prediction of one image from the other: a line, refined by a robust ridge regression.

The regressors of each channel are a piecewise-linear curve, a mix of the channels, low-order gain and offset
fields, and a kernel for subpixel shift and blur.
"""

import numpy as np

from brightcli.blocks import Array, Mask
from brightcli.engine.change.line import Line
from brightcli.engine.change.pair_block import ImageBlock, PairBlock
from brightcli.engine.change.statistics import (
    apply_table,
    compute_mean_square,
    multiply_channels,
)
from brightcli.engine.change.training import Coordinates, gather_pixels
from brightcli.structures import internal_dataclass

CURVE_TABLE_SIZE = 4096


@internal_dataclass
class Curve:
    """A piecewise-linear function: a table between `low` and `high`, and a slope beyond each of them.

    Outside `supported_range`, its standard error grows with `uncertain_slope`.
    """

    low: float
    high: float
    table: Array
    outer_slopes: tuple[float, float]
    supported_range: tuple[float, float]
    uncertain_slope: float

    def compute_uncertainty(self, values: Array) -> Array:
        """Return the signed standard error of the function at `values`."""
        distances: Array = values - values.clip(*self.supported_range)
        distances *= self.uncertain_slope
        return distances

    def evaluate(self, values: Array) -> Array:
        """Return the function at the float32 `values`."""
        factor = (CURVE_TABLE_SIZE - 1) / max(self.high - self.low, 1e-6)
        positions: Array = values.clip(self.low, self.high)
        outside = np.flatnonzero(positions != values)
        excess = values.take(outside) - positions.take(outside)
        positions *= np.float32(factor)
        positions += np.float32(0.5 - self.low * factor)
        heights: Array = apply_table(self.table, positions)
        heights.reshape(-1)[outside] += excess * np.where(excess < 0, *self.outer_slopes)
        return heights


@internal_dataclass
class Refinement:
    """The regression's correction to the line. Each array has one row per predicted channel.

    Attributes:
        curves: A function of the corresponding source channel, which includes the intercept.
        mix: The weights of all source channels.
        offset_fields: The coefficients of `compute_field_terms`.
        gain_fields: The same, for the factor of the source channel.
        kernels: The weights of the fine and medium bands, and of the gradient along z, y and x.
        max_mix_error: The mix is not applied where it raises the squared residual by much more than this.
    """

    curves: list[Curve]
    mix: Array
    offset_fields: Array
    gain_fields: Array
    kernels: Array
    max_mix_error: float


@internal_dataclass
class Predictor:
    """Predicts one image of a standardized pair from the other.

    Attributes:
        target_index: 1 if AFTER is predicted from BEFORE, 0 for the reverse.
        line: The first approximation.
        refinement: None for the identity.
        whitening: [C, C]: decorrelates the channels of a residual and keeps their mean variance.
        error_variance: The median squared residual of the smoothed training points.
        outlier_fraction: The fraction of them that the fit rejects.
        min_outlier_fraction: The lowest such fraction in any quartile of the source's intensity. A change is
            rejected at all intensities, an ambiguous brightness map only at some.
        line_error_variance: `error_variance` of the line alone.
        target_variance: The median square of their standardized target values.
    """

    target_index: int
    line: Line
    refinement: Refinement | None
    whitening: Array
    error_variance: float = 0.0
    outlier_fraction: float = 0.0
    min_outlier_fraction: float = 0.0
    line_error_variance: float = 0.0
    target_variance: float = 0.0

    def compute_residual(self, pair: PairBlock) -> Array:
        """Return the target minus its prediction [C, Z, Y, X].

        It is 0 at invalid and filled pixels, at seams, and where a clipped value permits the prediction.
        """
        source, target = pair.images[1 - self.target_index], pair.images[self.target_index]
        channel_count = len(target.values)
        gains, offsets = (values.astype(np.float32).reshape(-1, 1, 1, 1) for values in self.line)
        residual: Array = match_channels(source.values, channel_count) * gains
        residual += offsets
        np.subtract(target.values, residual, out=residual)
        if self.refinement:
            _subtract_refinement(residual, self.refinement, source, pair.coordinates)
        _apply_clipping(residual, source, target, bool(self.line.gain[0] > 0))
        if pair.is_filled is not None:
            residual *= ~pair.is_filled
        if pair.filters.valid is not None:
            residual *= pair.filters.valid
        for columns in pair.seams:
            residual[..., columns] = 0
        return residual

    def compute_extrapolation_variance(self, pair: PairBlock) -> Array:
        """Return on the reduced grid the uncertainty of the curves at intensities that few points support."""
        if self.refinement is None:
            return np.zeros(pair.filters.reduced.shape, np.float32)
        curves = self.refinement.curves
        channels = match_channels(pair.images[1 - self.target_index].reduced, len(curves))
        return compute_mean_square(
            np.stack(list(map(Curve.compute_uncertainty, curves, channels, strict=True)))
        )

    def whiten(self, residual: Array) -> Array:
        """Return `residual` with uncorrelated channels."""
        return residual if len(residual) == 1 else multiply_channels(self.whitening, residual)


def match_channels(values: Array, channel_count: int) -> Array:
    """Return the source channel of each predicted channel: the same one, or else the mean of all."""
    if len(values) == channel_count:
        return values
    return np.broadcast_to(values.mean(axis=0), (channel_count, *values.shape[1:]))


def compute_field_terms(coordinates: Coordinates) -> list[Array]:
    """Return the terms of a quadratic field."""
    z, y, x = coordinates
    return [z, z * z, y, y * y, x, x * x, y * x]


def _evaluate_field(coefficients: Array, coordinates: Coordinates) -> Array:
    """Return the sum of `compute_field_terms` with `coefficients`, in few passes over the full shape."""
    z, y, x = coordinates
    z1, z2, y1, y2, x1, x2, yx = coefficients.tolist()
    field: Array = (x1 + yx * y) * x
    field += (x2 * x) * x
    field += (y1 + y2 * y) * y
    return field + (z1 + z2 * z) * z if len(z) > 1 else field


def _subtract_refinement(
    residual: Array, refinement: Refinement, source: ImageBlock, coordinates: Coordinates
) -> None:
    for channel, values in enumerate(match_channels(source.values, len(residual))):
        residual[channel] -= refinement.curves[channel].evaluate(values)
        if refinement.offset_fields.any():
            residual[channel] -= _evaluate_field(refinement.offset_fields[channel], coordinates)
        if refinement.gain_fields.any():
            residual[channel] -= values * _evaluate_field(refinement.gain_fields[channel], coordinates)
    for index, weights in enumerate(refinement.kernels.T.astype(np.float32)):
        if weights.any():
            term = match_channels(source.compute_kernel_term(index), len(residual))
            residual -= weights.reshape(-1, 1, 1, 1) * term
    if refinement.mix.any():
        _subtract_mix(residual, refinement, source.values)


def _subtract_mix(residual: Array, refinement: Refinement, values: Array) -> None:
    """Subtract the channel mix, except from colors to which it was extrapolated wrongly."""
    mix = multiply_channels(refinement.mix, values)
    unmixed_square = compute_mean_square(residual)
    residual -= mix
    indices = np.flatnonzero(compute_mean_square(residual) > 9 * unmixed_square + refinement.max_mix_error)
    residual.reshape(len(mix), -1)[:, indices] += gather_pixels(mix, indices)


def _apply_clipping(residual: Array, source: ImageBlock, target: ImageBlock, is_increasing: bool) -> None:
    bounds: list[tuple[Mask, ...]] = [target.clipping] if target.clipping else []
    if source.clipping and len(source.values) == len(residual):
        bounds.append(source.clipping[::-1] if is_increasing else source.clipping)
    for may_be_lower, may_be_higher in bounds:
        np.minimum(residual, 0, out=residual, where=may_be_lower)
        np.maximum(residual, 0, out=residual, where=may_be_higher)
