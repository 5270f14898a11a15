"""The IRLS loop, and the construction of its parts from an initial line."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.normalization.line_search import (
    compute_min_scale,
    estimate_quantization_steps,
    find_initial_line,
)
from brightcli.engine.normalization.moments import Line, Moments
from brightcli.engine.normalization.robust.binning import BinAssignment, QuantileBinning
from brightcli.engine.normalization.robust.leverage import detect_uniform_background
from brightcli.engine.normalization.robust.norms import TukeyBiweight
from brightcli.engine.normalization.robust.parameters import RobustParameters
from brightcli.engine.normalization.robust.scale import BinnedScaleEstimator
from brightcli.engine.normalization.selection import PairedPixels
from brightcli.engine.normalization.subsampling import select_stratified_indices


class RobustFit(NamedTuple):
    """A robust line, the moments of its inliers, and the final state of the iteration."""

    line: Line
    inlier_moments: Moments
    iteration_count: int
    converged: bool


class _Observations(NamedTuple):
    """Pixels with their intensity bins and leverage weights, which are fixed during the iteration."""

    pixels: PairedPixels
    bins: BinAssignment
    leverage_weights: Array | float


def fit_robust_line(pixels: PairedPixels, parameters: RobustParameters) -> RobustFit:
    """Fit a line that is insensitive to changed pixels, provided that most pixels are unchanged.

    Args:
        pixels: Usable pixels, constant in neither image.
        parameters: The tuning constants.

    Returns:
        The fit. If the inliers are constant, it is the least-squares fit to all pixels, marked as not
        converged.
    """
    sample = pixels.select(select_stratified_indices(len(pixels.x), parameters.sample_size))
    if not sample.compute_moments().has_variance:
        sample = pixels
    steps = estimate_quantization_steps(sample)
    sample = sample._replace(x=sample.x.astype(np.float64), y=sample.y.astype(np.float64))
    initial_line, initial_scale = find_initial_line(pixels, steps, parameters.line_search)
    norm = parameters.norm

    intensities = _compute_intensities(sample, initial_line)
    squared_residuals = _compute_squared_residuals(sample, initial_line)
    is_inlier = squared_residuals <= (norm.cutoff * initial_scale) ** 2
    median, iqr = _compute_median_and_iqr(intensities[is_inlier] if is_inlier.any() else intensities)
    deviations = np.abs(intensities - median)
    binning = QuantileBinning(intensities, parameters.bin_quantiles)
    background = detect_uniform_background(deviations, squared_residuals, iqr, initial_scale, parameters)
    # Features on a uniform background are faint, so the noise in x would bias least squares.
    fit_line = Moments.fit_reduced_major_axis if background else Moments.fit_least_squares

    def create_observations(pixels: PairedPixels, intensities: Array) -> _Observations:
        leverage_weights = background.compute_weights(np.abs(intensities - median)) if background else 1.0
        return _Observations(pixels, binning.assign_bins(intensities), leverage_weights)

    observations = create_observations(sample, intensities)
    bin_distances = observations.bins.sum_by_bin(deviations) / np.maximum(observations.bins.sum_by_bin(), 1)
    min_scale = float(compute_min_scale(initial_line.a, steps, sample.compute_moments()))
    scale_estimator = BinnedScaleEstimator(bin_distances, initial_scale, min_scale, parameters)
    line, iteration_count, converged = _run_irls(
        observations, initial_line, norm, scale_estimator, fit_line, parameters
    )

    _, bins, leverage_weights = create_observations(pixels, _compute_intensities(pixels, initial_line))
    robust_weights = norm.compute_weights(
        _compute_squared_residuals(pixels, line), scale_estimator.get_variances(bins)
    )
    moments = pixels.compute_moments(robust_weights * leverage_weights)
    if not moments.has_variance:
        moments = pixels.compute_moments()
        return RobustFit(moments.fit_least_squares(), moments, iteration_count, converged=False)
    inlier_moments = pixels.compute_moments((robust_weights > 0) * leverage_weights)
    return RobustFit(fit_line(moments), inlier_moments, iteration_count, converged)


def _run_irls(
    observations: _Observations,
    line: Line,
    norm: TukeyBiweight,
    scale_estimator: BinnedScaleEstimator,
    fit_line: Callable[[Moments], Line],
    parameters: RobustParameters,
) -> tuple[Line, int, bool]:
    """Refine `line` and update `scale_estimator`. Return the line, the iteration count and convergence."""
    pixels, bins, leverage_weights = observations
    iteration_count, converged = 0, False
    while not converged and iteration_count < parameters.max_iteration_count:
        iteration_count += 1
        squared_residuals = _compute_squared_residuals(pixels, line)
        robust_weights = norm.compute_weights(squared_residuals, scale_estimator.get_variances(bins))
        moments = pixels.compute_moments(robust_weights * leverage_weights)
        if not moments.has_variance:
            break
        previous_line, line = line, fit_line(moments)
        scale_change = scale_estimator.update(squared_residuals, robust_weights, bins)
        displacement = _compute_rms_difference(line, previous_line, moments)
        is_negligible = displacement <= scale_estimator.min_scale * parameters.tolerance
        line_change = 0 if is_negligible else displacement / moments.compute_rmse(line)
        converged = max(line_change, scale_change) < parameters.tolerance
    return line, iteration_count, converged


def _compute_rms_difference(first: Line, second: Line, moments: Moments) -> float:
    """Return the root mean square difference between two lines, over the x values of `moments`."""
    gain_difference = first.a - second.a
    mean_difference = gain_difference * moments.mean_x + first.b - second.b
    return math.hypot(mean_difference, gain_difference * moments.std_x)


def _compute_squared_residuals(pixels: PairedPixels, line: Line) -> Array:
    residuals = line.compute_residuals(pixels.x, pixels.y)
    residuals *= residuals
    return residuals


def _compute_intensities(pixels: PairedPixels, line: Line) -> Array:
    """Return the mean of each pixel's reference value and its prediction by `line`."""
    intensities: Array = (line.predict(pixels.x) + pixels.y) / 2
    return intensities


def _compute_median_and_iqr(values: Array) -> tuple[float, float]:
    sorted_values = np.sort(values)
    lower, median, upper = (float(sorted_values[len(values) * quartile // 4]) for quartile in (1, 2, 3))
    return median, upper - lower
