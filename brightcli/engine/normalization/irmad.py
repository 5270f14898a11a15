"""Selection of unchanged pixels by iteratively reweighted multivariate alteration detection (IR-MAD).

Reference: Nielsen, "The regularized iteratively reweighted MAD method for change detection in multi- and
hyperspectral data", IEEE Transactions on Image Processing 16(2), 2007.
"""

from collections.abc import Sequence
from dataclasses import field

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.normalization.chi_square import compute_chi_square_p_values
from brightcli.engine.normalization.line_search import (
    LineSearchParameters,
    estimate_quantization_steps,
    find_initial_line,
)
from brightcli.engine.normalization.order_statistics import estimate_quantization_step
from brightcli.engine.normalization.result import Convergence
from brightcli.engine.normalization.selection import PairedPixels
from brightcli.engine.normalization.subsampling import select_stratified_indices
from brightcli.structures import internal_dataclass


@internal_dataclass
class IrmadParameters:
    """The tuning constants of IR-MAD.

    Attributes:
        sample_size: The number of pixels in the iteration. All pixels are scored afterward.
        max_iteration_count: The iteration limit.
        tolerance: The iteration has converged when every canonical correlation changes by less.
        min_p_value: Pixels with a higher p-value are inliers.
        min_inlier_count: If there are fewer inliers, the pixels with the highest p-values are used.
        rank_tolerance: Principal components with less than this fraction of the largest variance are dropped.
        initial_weight_scale: With one independent channel, the initial weights fall to a quarter at this
            multiple of the residual scale of the initial line.
        line_search: The constants of the search for that line.
    """

    sample_size: int = 1 << 15
    max_iteration_count: int = 50
    tolerance: float = 0.001
    min_p_value: float = 0.95
    min_inlier_count: int = 100
    rank_tolerance: float = 1e-9
    initial_weight_scale: float = 3
    line_search: LineSearchParameters = field(default_factory=LineSearchParameters)


def find_unchanged_pixels(
    channels: Sequence[PairedPixels], parameters: IrmadParameters
) -> tuple[Array, Convergence]:
    """Return the indices of the unchanged pixels, and the final state of the iteration.

    Args:
        channels: The same usable pixels in each channel. No channel is constant in either image.
        parameters: The tuning constants.
    """
    pixel_count = len(channels[0].x)
    variables = [pixels.x for pixels in channels] + [pixels.y for pixels in channels]
    sample_indices = select_stratified_indices(pixel_count, parameters.sample_size)
    if any(np.ptp(values[sample_indices].astype(np.float64)) == 0 for values in variables):
        sample_indices = np.arange(pixel_count)
    data = np.array([values[sample_indices] for values in variables], np.float64)
    means, stds = data.mean(axis=1, keepdims=True), data.std(axis=1, keepdims=True)
    data = (data - means) / stds
    steps = np.array([estimate_quantization_step(values[sample_indices]) for values in variables])
    quantization_variances = (steps / stds[:, 0]) ** 2 / 12
    channel_weights = [pixels.weights[sample_indices] for pixels in channels if pixels.weights is not None]
    prior_weights = np.mean(channel_weights, axis=0) if channel_weights else np.ones(len(sample_indices))

    weights, correlations = prior_weights, np.zeros(0)
    x_data = data[: len(channels)]
    if len(_compute_whitening_matrix(x_data @ x_data.T, parameters.rank_tolerance)) == 1:
        weights = prior_weights * _compute_initial_weights(channels[0].select(sample_indices), parameters)
    iteration_count, converged = 0, False
    while not converged and iteration_count < parameters.max_iteration_count:
        iteration_count += 1
        previous_correlations = correlations
        total_weight = weights.sum()
        weighted_means = (data @ weights / total_weight)[:, None]
        centered = data - weighted_means
        covariance = (centered * weights) @ centered.T / total_weight
        projection, correlations = _compute_mad_projection(
            covariance, quantization_variances, parameters.rank_tolerance
        )
        chi_squares = _sum_squares(projection @ centered)
        weights = prior_weights * compute_chi_square_p_values(chi_squares, len(projection))
        if previous_correlations.shape == correlations.shape:
            changes = np.abs(correlations - previous_correlations)
            converged = float(changes.max()) < parameters.tolerance

    origin = means + weighted_means * stds
    chi_squares = _compute_chi_squares(variables, origin, projection / stds.T, parameters.sample_size)
    inlier_indices = _select_inliers(variables, chi_squares, len(projection), parameters)
    return inlier_indices, Convergence(
        iterations=iteration_count,
        converged=converged,
        sampled_pixels=pixel_count,
        trusted_pixels=len(inlier_indices),
        correlations=tuple(correlations.tolist()),
    )


def _compute_initial_weights(pixels: PairedPixels, parameters: IrmadParameters) -> Array:
    """Return weights that decrease with the distance from a robust initial line.

    With one channel and equal weights, a large changed region biases the first iteration irrecoverably.
    """
    line, scale = find_initial_line(pixels, estimate_quantization_steps(pixels), parameters.line_search)
    residuals = line.compute_residuals(pixels.x, pixels.y)
    squares = np.square(residuals / (parameters.initial_weight_scale * scale))
    weights: Array = 1 / np.square(1 + squares)
    return weights


def _compute_chi_squares(variables: list[Array], origin: Array, projection: Array, chunk_size: int) -> Array:
    """Return the sum of the squared MAD variates of every pixel, computed in chunks to bound memory."""
    chi_squares = []
    for start in range(0, len(variables[0]), chunk_size):
        chunk = np.array([values[start : start + chunk_size] for values in variables])
        chi_squares.append(_sum_squares(projection @ (chunk - origin)))
    return np.concatenate(chi_squares)


def _select_inliers(
    variables: list[Array], chi_squares: Array, degrees_of_freedom: int, parameters: IrmadParameters
) -> Array:
    """Return the indices with high p-values, extended until they are numerous and no variable is constant."""

    def has_variance(indices: Array) -> bool:
        return all(values[indices].min() < values[indices].max() for values in variables)

    p_values = compute_chi_square_p_values(chi_squares, degrees_of_freedom)
    inlier_indices = np.flatnonzero(p_values > parameters.min_p_value)
    if len(inlier_indices) >= parameters.min_inlier_count and has_variance(inlier_indices):
        return inlier_indices
    order = np.argsort(chi_squares, kind="stable")
    count = min(max(parameters.min_inlier_count, len(inlier_indices)), max(2, len(order) // 2))
    while count < len(order) and not has_variance(order[:count]):
        count *= 2
    return order[:count]


def _sum_squares(rows: Array) -> Array:
    sums: Array = np.einsum("ij,ij->j", rows, rows)
    return sums


def _compute_mad_projection(
    covariance: Array, quantization_variances: Array, rank_tolerance: float
) -> tuple[Array, Array]:
    """Return the matrix that maps (x, y) to MAD variates of unit variance, and the canonical correlations."""
    channel_count = len(covariance) // 2
    x_slice, y_slice = slice(channel_count), slice(channel_count, None)
    x_whitening = _compute_whitening_matrix(covariance[x_slice, x_slice], rank_tolerance)
    y_whitening = _compute_whitening_matrix(covariance[y_slice, y_slice], rank_tolerance)
    cross_covariance = x_whitening @ covariance[x_slice, y_slice] @ y_whitening.T
    left_vectors, correlations, right_vectors = np.linalg.svd(cross_covariance, full_matrices=False)
    correlations = np.minimum(correlations, 1)
    projection = np.hstack([left_vectors.T @ x_whitening, -right_vectors @ y_whitening])
    # Reweighting reduces the variances at every iteration. Below the quantization error, it would select
    # a single row of the lattice of intensity pairs.
    min_variances = np.square(projection) @ quantization_variances + 1e-12
    variances = np.maximum(2 * (1 - correlations), min_variances)
    return projection / np.sqrt(variances)[:, None], correlations


def _compute_whitening_matrix(covariance: Array, rank_tolerance: float) -> Array:
    """Return the matrix [rank, C] that maps variables with `covariance` to uncorrelated unit variates."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    eigenvalues = np.maximum(eigenvalues, 1e-30)
    is_significant = eigenvalues > rank_tolerance * eigenvalues[-1]
    columns: Array = eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant])
    return columns.T
