"""The estimator of the residual scale as a function of intensity."""

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.normalization.order_statistics import find_weighted_quantile_indices
from brightcli.engine.normalization.robust.binning import BinAssignment
from brightcli.engine.normalization.robust.parameters import RobustParameters


class BinnedScaleEstimator:
    """The variance of the inlier residuals in each intensity bin.

    The estimate starts too low and grows until it covers the noise, so it converges below the outliers.

    Args:
        bin_distances: For each bin, the mean distance of its pixels from the median intensity.
        initial_scale: A rough estimate of the residual standard deviation.
        min_scale: A lower bound on the standard deviation in every bin.
        parameters: The tuning constants.
    """

    def __init__(
        self, bin_distances: Array, initial_scale: float, min_scale: float, parameters: RobustParameters
    ) -> None:
        self.min_scale = min_scale
        self._parameters = parameters
        self._max_excess_variances = np.square(parameters.max_noise_slope * bin_distances)
        self._variances: Array = np.full(len(bin_distances), max(initial_scale / 2, min_scale) ** 2)

    def get_variances(self, bins: BinAssignment) -> Array:
        """Return the current noise variance of each pixel in `bins`."""
        return self._variances.take(bins.indices)

    def update(self, squared_residuals: Array, robust_weights: Array, bins: BinAssignment) -> float:
        """Re-estimate the variances from per-pixel values, and return the mean relative change in scale."""
        prior_count = self._parameters.prior_pixel_count
        counts = bins.sum_by_bin(robust_weights)
        sums = bins.sum_by_bin(robust_weights * squared_residuals) / self._parameters.norm.consistency_factor
        raw_variances = sums / np.maximum(counts, 1e-300)
        order = np.argsort(raw_variances)
        median_rank = find_weighted_quantile_indices(counts[order], np.array(0.5))
        typical_variance = raw_variances[order[median_rank]]
        variances = (sums + prior_count * typical_variance) / (counts + prior_count)
        variances = np.minimum(variances, 2 * typical_variance + self._max_excess_variances)
        variances = np.maximum(variances, self.min_scale**2)
        log_ratios = np.abs(np.log(variances / self._variances))
        self._variances = variances
        return float(log_ratios @ counts) / float(counts.sum()) / 2
