"""One-factor analysis: each image is `loading * latent + offset` plus independent noise.

Reference: Rubin and Thayer, "EM algorithms for ML factor analysis", Psychometrika 47(1), 1982.
"""

from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array
from brightcli.structures import internal_dataclass

# Added to denominators, so that an image with no observed pixel gets a loading of 0.
_EPSILON = 1e-200


@internal_dataclass
class FactorAnalysisParameters:
    """The tuning constants of the EM algorithm.

    Attributes:
        max_iteration_count: The iteration limit.
        loading_tolerance: Convergence requires every loading to change by less than this.
        variance_tolerance: It also requires every noise variance to change by less than this fraction.
        initial_variance: The initial noise variance of every standardized image.
        min_variance_ratio: A lower bound on each noise variance, relative to their median. Without it,
            two copies of one image would become the latent image.
    """

    max_iteration_count: int = 300
    loading_tolerance: float = 1e-5
    variance_tolerance: float = 5e-3
    initial_variance: float = 0.1
    min_variance_ratio: float = 0.02


class FactorModel(NamedTuple):
    """A fitted model. `latent` has one value per pixel and unit variance; other arrays have one per image."""

    loadings: Array
    offsets: Array
    noise_variances: Array
    latent: Array
    iteration_count: int
    converged: bool


def fit_factor_model(
    values: Array, observed: Array, weights: Array, parameters: FactorAnalysisParameters
) -> FactorModel:
    """Fit the model by the EM algorithm with missing data. An iteration is linear in the image count.

    Args:
        values: The standardized images [image, pixel], with 0 for missing values.
        observed: A float array of the same shape: 1 for observed values and 0 for missing ones.
        weights: The weight of each pixel.
        parameters: The tuning constants.

    Returns:
        The model, with the sign for which most loadings are positive.
    """
    total_weights = np.maximum(observed @ weights, _EPSILON)
    sums, sum_squares = values @ weights, np.einsum("ij,ij,j->i", values, values, weights)
    centered_sum_squares = sum_squares - sums**2 / total_weights
    latent_weights = weights * observed.any(axis=0) + _EPSILON
    latent_weights /= latent_weights.sum()
    # All images start with the same magnitudes, so the result does not depend on their order.
    covariances_with_first = values @ (values[0] * weights)
    loadings = np.where(covariances_with_first < 0, -1.0, 1.0)
    offsets, variances = np.zeros(len(values)), np.full(len(values), parameters.initial_variance)
    iteration_count, converged = 0, False
    while not converged and iteration_count < parameters.max_iteration_count:
        iteration_count += 1
        previous_loadings, previous_variances = loadings, variances
        latent, posterior_variance = _estimate_latent(
            values, observed, loadings, offsets, variances, latent_weights
        )

        weighted_latent = latent * weights
        weighted_squares = (np.square(latent) + posterior_variance) * weights
        latent_sums, latent_sum_squares = np.stack([weighted_latent, weighted_squares]) @ observed.T
        cross_products = values @ weighted_latent - sums * latent_sums / total_weights
        latent_scatter = latent_sum_squares - latent_sums**2 / total_weights
        loadings = cross_products / (latent_scatter + _EPSILON)
        offsets = (sums - loadings * latent_sums) / total_weights
        variances = (centered_sum_squares - loadings * cross_products) / total_weights
        min_variance = max(parameters.min_variance_ratio * float(np.median(variances)), 1e-12)
        variances = np.maximum(variances, min_variance)

        loading_changes = np.abs(loadings - previous_loadings)
        variance_changes = np.abs(variances / previous_variances - 1)
        converged = (
            float(loading_changes.max()) < parameters.loading_tolerance
            and float(variance_changes.max()) < parameters.variance_tolerance
        )
    sign = -1 if np.sign(loadings).sum() < 0 else 1
    return FactorModel(sign * loadings, offsets, variances, sign * latent, iteration_count, converged)


def _estimate_latent(
    values: Array, observed: Array, loadings: Array, offsets: Array, variances: Array, latent_weights: Array
) -> tuple[Array, Array]:
    """The E-step: return the posterior mean and variance of each pixel of the standardized latent image."""
    precision_weighted_loadings = loadings / variances
    terms = np.stack([precision_weighted_loadings * loadings, precision_weighted_loadings * offsets])
    precision, bias = terms @ observed
    posterior_variance = 1 / (1 + precision)
    latent = (precision_weighted_loadings @ values - bias) * posterior_variance
    # Standardizing at each iteration removes the direction in which EM converges most slowly.
    latent -= latent @ latent_weights
    total_variance = (np.square(latent) + posterior_variance) @ latent_weights
    return latent / np.sqrt(total_variance), posterior_variance / total_variance
