"""The initial line of the iterative methods, found by a deterministic RANSAC-like search."""

import numpy as np

from brightcli.blocks import Array
from brightcli.blocks.sampling import INVERSE_GOLDEN_RATIO
from brightcli.engine.normalization.moments import Line, Moments
from brightcli.engine.normalization.order_statistics import (
    compute_upper_median,
    estimate_quantization_step,
    find_weighted_quantile_indices,
)
from brightcli.engine.normalization.selection import PairedPixels
from brightcli.engine.normalization.subsampling import select_stratified_indices
from brightcli.structures import internal_dataclass

# The quantization steps of x and y.
type QuantizationSteps = tuple[float, float]

# The lower quartile of the absolute value of a standard normal variable.
_HALF_NORMAL_LOWER_QUARTILE = 0.319
# The density at 0 of Student's t distribution with 3 degrees of freedom.
_STUDENT_T_PEAK_DENSITY = 0.37


@internal_dataclass
class LineSearchParameters:
    """The tuning constants of the search.

    Attributes:
        sample_size: The size of the stratified sample on which candidates are scored.
        candidate_count: The number of candidate lines through two pixels.
        scale_sample_size: The number of residuals from which the scale of a candidate is estimated.
        feature_distance: A pixel is a feature if it lies this many interquartile ranges beyond a quartile
            in both images. The default is about five standard deviations from the mean.
        density_window_divisor: The marginal densities are estimated over the sample size divided by this
            number of neighbors on each side.
    """

    sample_size: int = 2048
    candidate_count: int = 128
    scale_sample_size: int = 512
    feature_distance: float = 3.0
    density_window_divisor: int = 128


def estimate_quantization_steps(pixels: PairedPixels) -> QuantizationSteps:
    """Return the steps to which x and y were rounded."""
    return estimate_quantization_step(pixels.x), estimate_quantization_step(pixels.y)


def compute_min_scale(gain: Array | float, steps: QuantizationSteps, moments: Moments) -> Array:
    """Return a lower bound on the residual scale, such that quantization error alone is never an outlier."""
    quantization_error = np.hypot(gain * steps[0], steps[1])
    min_scale: Array = quantization_error / 3 + 1e-6 * moments.std_y
    return min_scale


def find_initial_line(
    pixels: PairedPixels, steps: QuantizationSteps, parameters: LineSearchParameters
) -> tuple[Line, float]:
    """Return the candidate line that best predicts each image from the other, and its residual scale.

    The score is a likelihood ratio against the marginal histograms. The smallest residuals would be the
    wrong criterion: a horizontal line through a uniform sky or cloud has those, but explains nothing.

    Args:
        pixels: Usable pixels, constant in neither image.
        steps: Their quantization steps.
        parameters: The tuning constants.
    """
    moments = pixels.compute_moments()
    std_x, std_y = moments.std_x, moments.std_y
    sample = pixels.select(_select_sample_indices(pixels, parameters))
    x, y = (sample.x - moments.mean_x) / std_x, (sample.y - moments.mean_y) / std_y
    weights = np.ones(len(x)) if sample.weights is None else sample.weights
    slopes, intercepts = _generate_candidates(x, y, weights, parameters.candidate_count)
    slopes = np.append(slopes, moments.fit_reduced_major_axis().a * std_x / std_y)
    intercepts = np.append(intercepts, 0)

    residuals = y - slopes[:, None] * x
    residuals -= intercepts[:, None]
    distances = np.abs(residuals).astype(np.float32)
    min_scales = compute_min_scale(slopes * std_y / std_x, steps, moments) / std_y
    scales = np.maximum(_estimate_scales(distances, weights, parameters.scale_sample_size), min_scales)
    distances /= scales[:, None].astype(np.float32)

    x_inverse_density = _estimate_inverse_density(x, steps[0] / std_x, parameters.density_window_divisor)
    y_inverse_density = _estimate_inverse_density(y, steps[1] / std_y, parameters.density_window_divisor)
    inverse_density = np.sqrt(x_inverse_density * y_inverse_density).astype(np.float32)
    scores = _score_candidates(slopes, scales, distances, inverse_density) @ weights
    best_index = int(np.argmax(scores))
    gain = float(slopes[best_index]) * std_y / std_x
    offset = moments.fit_offset(gain).b + float(intercepts[best_index]) * std_y
    return Line(gain, offset), float(scales[best_index]) * std_y


def _select_sample_indices(pixels: PairedPixels, parameters: LineSearchParameters) -> Array:
    """Return a stratified sample plus features, such as stars, of which that sample may contain too few."""
    indices = select_stratified_indices(len(pixels.x), parameters.sample_size)
    is_feature = np.ones(len(pixels.x), bool)
    for values in (pixels.x, pixels.y):
        sorted_values = np.sort(values[indices])
        lower_quartile, upper_quartile = sorted_values[[len(indices) // 4, len(indices) * 3 // 4]].tolist()
        margin = parameters.feature_distance * (upper_quartile - lower_quartile)
        is_feature &= (values < lower_quartile - margin) | (values > upper_quartile + margin)
    feature_indices = np.flatnonzero(is_feature)
    feature_indices = feature_indices[select_stratified_indices(len(feature_indices), len(indices) // 4)]
    return np.concatenate([indices, feature_indices])


def _generate_candidates(x: Array, y: Array, weights: Array, count: int) -> tuple[Array, Array]:
    """Return the slopes and intercepts of at most `count` lines through two pixels.

    The first pixel is drawn by weight, and the second by weight times leverage.
    """
    deviation_products = (x - compute_upper_median(x)) * (y - compute_upper_median(y))
    leverage = np.sqrt(np.abs(deviation_products)) + 1e-9
    first = _draw_indices(weights, count)
    second = find_weighted_quantile_indices(weights * leverage, np.arange(count) * INVERSE_GOLDEN_RATIO % 1)
    delta_x, delta_y = x[second] - x[first], y[second] - y[first]
    is_oblique = (delta_x != 0) & (delta_y != 0)
    slopes = (delta_y[is_oblique] / delta_x[is_oblique]).astype(np.float64)
    first = first[is_oblique]
    return slopes, y[first] - slopes * x[first]


def _draw_indices(weights: Array, count: int) -> Array:
    """Return a systematic sample of `count` indices, with probabilities proportional to `weights`."""
    return find_weighted_quantile_indices(weights, (np.arange(count) + 0.5) / count)


def _estimate_scales(distances: Array, weights: Array, sample_size: int) -> Array:
    """Return each candidate's normal scale, from the lower quartile of `distances[candidate, pixel]`."""
    sorted_distances = np.sort(distances[:, _draw_indices(weights, sample_size)], axis=1)
    scales: Array = sorted_distances[:, sample_size // 4] / _HALF_NORMAL_LOWER_QUARTILE
    return scales


def _score_candidates(slopes: Array, scales: Array, distances: Array, inverse_density: Array) -> Array:
    """Return the log-likelihood ratios [candidate, pixel] of a mixture of inliers and unrelated pixels.

    Inlier residuals follow Student's t distribution. `distances` are in units of `scales`.
    """
    root_slopes = np.sqrt(np.abs(slopes))
    peak_densities = (_STUDENT_T_PEAK_DENSITY * root_slopes / scales).astype(np.float32)
    squares = np.square(np.minimum(distances, 1e6))
    decay = np.square(1 + squares / 3)
    likelihood_ratios = peak_densities[:, None] * inverse_density / decay
    return np.asarray(np.log1p(2 * likelihood_ratios))


def _estimate_inverse_density(values: Array, step: float, window_divisor: int) -> Array:
    """Return the reciprocal of a nearest-neighbor density estimate at each of `values`."""
    sorted_values = np.sort(values)
    radius = max(1, len(values) // window_divisor)
    first = np.maximum(np.searchsorted(sorted_values, values, "left") - radius, 0)
    last = np.minimum(np.searchsorted(sorted_values, values, "right") + radius, len(values)) - 1
    widths = sorted_values[last] - sorted_values[first] + step
    inverse_density: Array = widths * len(values) / (last - first + 1)
    return inverse_density
