"""The first fit of a pair: the identity for an edited copy, otherwise a robust line per channel."""

from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Mask
from brightcli.engine.change.pair_block import PairBlock
from brightcli.engine.change.statistics import compute_mean_square, compute_median, compute_robust_weights
from brightcli.engine.change.training import gather_pixels
from brightcli.structures import internal_dataclass


@internal_dataclass
class LineParameters:
    """Constants of the first fit.

    Attributes:
        iteration_count: The number of reweighting steps from each start.
        correlation_scale: The sigma of the window in which the structure of the images is correlated.
        inversion_correlation: Below this correlation the gain is negative.
        min_subset_correlation: Below this correlation, the third start has selected an empty background.
        min_exact_fraction: A copy has at least this fraction of exactly equal, non-constant neighborhoods.
        min_structure_fraction: An image has structure if its coarse band has this fraction of its variance.
        min_related_correlation: Such images are related if their coarse bands correlate this much...
        min_related_ratio: ...or if their squared local correlation is this multiple of that by chance.
        max_noise_contrast: Differences of both signs up to this fraction of the contrast are noise.
        max_noise_fraction: A copy has noise in at most this fraction of its unequal neighborhoods.
    """

    iteration_count: int = 8
    correlation_scale: float = 5.0
    inversion_correlation: float = -0.3
    min_subset_correlation: float = 0.9
    min_exact_fraction: float = 0.04
    min_structure_fraction: float = 0.25
    min_related_correlation: float = 0.5
    min_related_ratio: float = 1.3
    max_noise_contrast: float = 0.2
    max_noise_fraction: float = 0.2


class Line(NamedTuple):
    """`target = gain * source + offset`, with one value per channel, or one for all channels."""

    gain: Array
    offset: Array

    def invert(self) -> Line:
        """Return the line from the target to the source."""
        return Line(1 / self.gain, -self.offset / self.gain)


class _LineFit(NamedTuple):
    line: Line
    weights: Array
    median_square: float
    correlation: float


def fit_line(
    pair: PairBlock, points: Array, variance_floor: float, parameters: LineParameters
) -> tuple[Line, Array]:
    """Return the reduced major axis line from BEFORE to AFTER, and the robust weights of `points`.

    The fit has three starts, and the one with the lowest median residual wins. The first weights all points.
    The second weights those whose local structure correlates, and survives a change of a large area.
    The third weights the densest residuals under the gain of that structure.
    Images with different channel counts are compared by their channel means.
    """
    x, y = (values.astype(np.float64) for values in _gather_coarse(pair, points))
    if len(x) != len(y):
        x, y = x.mean(axis=0, keepdims=True), y.mean(axis=0, keepdims=True)
    structure = _get_structure(pair)
    correlations = _correlate_locally(pair, *structure, points, parameters)
    starts = np.ones(len(points)), np.asarray(correlations >= compute_median(correlations), float)
    fits = [_reweight_line(x, y, weights, variance_floor, parameters) for weights in starts]
    # A large change inflates the variance of one image, and both starts can end between the two groups of
    # points. The amplitude of the local structure gives a gain that it does not affect.
    x_amplitude, y_amplitude = (
        compute_median(np.abs(pair.gather_reduced(each, points))) + 1e-6 for each in structure
    )
    gain = np.sign(fits[0].line.gain[0]) * y_amplitude / x_amplitude
    densest = _reweight_line(
        x, y, _select_densest_third((y - gain * x).mean(axis=0)), variance_floor, parameters
    )
    if abs(densest.correlation) > parameters.min_subset_correlation:
        fits.append(densest)
    best = min(fits, key=lambda fit: fit.median_square)
    return best.line, best.weights


def _select_densest_third(values: Array) -> Array:
    ranked, count = np.sort(values), len(values) // 3
    start = np.argmin(ranked[count:] - ranked[: len(ranked) - count])
    return np.asarray((values >= ranked[start]) & (values <= ranked[start + count]), float)


def is_related(pair: PairBlock, points: Array, parameters: LineParameters) -> bool:
    """Return False if an image has structure, and the other shares no more of it than by chance."""
    coarse, values = (
        [array.mean(axis=0, dtype=np.float64).clip(-3, 3) for array in arrays]
        for arrays in (_gather_coarse(pair, points), [gather_pixels(x.values, points) for x in pair.images])
    )
    variances = [float(each.var()) + 1e-12 for each in coarse]
    if all(
        x < parameters.min_structure_fraction * y.var() + 1e-9 for x, y in zip(variances, values, strict=True)
    ):
        return True
    covariance = float(np.mean((coarse[0] - coarse[0].mean()) * coarse[1]))
    if covariance**2 > parameters.min_related_correlation**2 * variances[0] * variances[1]:
        return True
    before, after = _get_structure(pair)
    displaced = np.roll(after, [size // 2 for size in after.shape], (0, 1, 2))
    actual, chance = (
        _correlate_locally(pair, before, each, points, parameters) for each in (after, displaced)
    )
    return bool(actual @ actual > parameters.min_related_ratio * chance @ chance)


def _gather_coarse(pair: PairBlock, points: Array) -> list[Array]:
    return [pair.gather_reduced(image.reduced_coarse, points) for image in pair.images]


def _get_structure(pair: PairBlock) -> tuple[Array, Array]:
    before, after = (image.reduced_medium_band.mean(axis=0) for image in pair.images)
    return before, after


def _correlate_locally(
    pair: PairBlock, before: Array, after: Array, points: Array, parameters: LineParameters
) -> Array:
    products = np.stack([before * after, before * before, after * after])
    covariance, *variances = pair.gather_reduced(
        pair.filters.smooth_reduced(products, parameters.correlation_scale), points
    ).astype(np.float64)
    return np.asarray(covariance / np.sqrt(variances[0] * variances[1] + 1e-12))


def _reweight_line(
    x: Array, y: Array, weights: Array, variance_floor: float, parameters: LineParameters
) -> _LineFit:
    for _ in range(parameters.iteration_count):
        weights = weights / weights.sum()
        x_mean, y_mean = x @ weights, y @ weights
        dx, dy = x - x_mean[:, None], y - y_mean[:, None]
        x_variance, y_variance = (dx * dx) @ weights + 1e-4, (dy * dy) @ weights + 1e-4
        covariance = float(np.sum((dx * dy) @ weights))
        correlation = covariance / np.sqrt(x_variance.sum() * y_variance.sum())
        gain = np.sqrt(y_variance / x_variance) * (
            -1 if correlation < parameters.inversion_correlation else 1
        )
        residuals = dy - gain[:, None] * dx
        squares = compute_mean_square(residuals / np.sqrt(np.abs(gain))[:, None])
        weights = compute_robust_weights(squares, variance_floor)
    return _LineFit(Line(gain, y_mean - gain * x_mean), weights, compute_median(squares), correlation)


def is_edited_copy(
    differences: Array, has_structure: Mask, line_errors: Array, step: float, parameters: LineParameters
) -> bool:
    """Return whether the identity, with no noise, describes the pair better than a fitted line.

    Args:
        differences: AFTER minus BEFORE in the neighborhoods [C, K, N] of the training points, in units of
            the contrast.
        has_structure: [N]: the neighborhoods that are constant in neither image.
        line_errors: [N]: the largest residual of the line in each neighborhood, in quantization steps.
        step: The quantization step, in units of the contrast.
        parameters: The constants.
    """
    is_equal = ~differences.any(axis=(0, 1))
    if is_equal.all() or not has_structure.any():  # Without shared structure, no gain can be estimated.
        return True
    if is_equal[has_structure].mean() < parameters.min_exact_fraction:
        return False
    # A gain near 1 leaves the dark levels equal; the line then explains both kinds of neighborhood.
    is_on_line = line_errors <= 1
    if is_on_line[is_equal].mean() > 0.9 and is_on_line[~is_equal].mean() > 0.9:
        return bool(is_equal.mean() > 0.9)
    # Video codecs copy some blocks exactly, and few photons or levels make neighborhoods equal by chance.
    is_small = np.abs(differences).max(axis=(0, 1)) < max(parameters.max_noise_contrast, 2.5 * step)
    has_both_signs = (differences > 0).any(axis=1) & (differences < 0).any(axis=1)
    noise_count = np.count_nonzero(is_small & has_both_signs.any(axis=0))
    return bool(noise_count <= parameters.max_noise_fraction * np.count_nonzero(has_structure & ~is_equal))
