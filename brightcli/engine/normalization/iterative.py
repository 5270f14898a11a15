"""The iterative methods "robust" and "irmad", applied to a subsample from the statistics scan."""

from collections.abc import Sequence
from dataclasses import field
from functools import reduce
from itertools import compress

import numpy as np

from brightcli.blocks import scan_blocks
from brightcli.engine.normalization.irmad import IrmadParameters, find_unchanged_pixels
from brightcli.engine.normalization.moments import Line
from brightcli.engine.normalization.order_statistics import compute_upper_median
from brightcli.engine.normalization.pair_statistics import PairStatistics, compute_pair_statistics
from brightcli.engine.normalization.result import MIN_ACCEPTABLE_R2, Convergence, LineEstimate
from brightcli.engine.normalization.robust.parameters import RobustParameters
from brightcli.engine.normalization.robust.photometry import fit_source_fluxes
from brightcli.engine.normalization.robust.regression import fit_robust_line
from brightcli.engine.normalization.selection import PairedPixels, PairSelector, intersect_masks
from brightcli.engine.normalization.settings import Method
from brightcli.engine.normalization.subsampling import Subsampler, select_stratified_indices
from brightcli.errors import DegenerateImageError, Parameter
from brightcli.structures import internal_dataclass


@internal_dataclass
class IterativeParameters:
    """The tuning constants of the iterative methods.

    Attributes:
        max_sample_pixel_count: The size of the subsample.
        max_sample_value_count: A bound on pixels times channels, which limits memory for many channels.
        min_usable_fraction: If fewer pixels are usable, a second scan samples the usable pixels only.
        validation_pixel_count: The number of pixels on which an IR-MAD line is checked.
        robust: The constants of "robust".
        irmad: The constants of "irmad".
    """

    max_sample_pixel_count: int = 1 << 18
    max_sample_value_count: int = 1 << 22
    min_usable_fraction: float = 0.25
    validation_pixel_count: int = 4096
    robust: RobustParameters = field(default_factory=RobustParameters)
    irmad: IrmadParameters = field(default_factory=IrmadParameters)


def fit_iteratively(
    selector: PairSelector, parameters: IterativeParameters | None = None
) -> tuple[list[PairStatistics], list[LineEstimate], Convergence]:
    """Fit the pair by the method in `selector.settings`, which must be "robust" or "irmad".

    Returns:
        The statistics of every channel, an estimate for each nonconstant channel, and the convergence.

    Raises:
        DegenerateImageError: A channel is constant in the subsample. See also `compute_pair_statistics`.
    """
    parameters = parameters or IterativeParameters()
    image = selector.image
    budget = min(parameters.max_sample_pixel_count, parameters.max_sample_value_count // image.channel_count)
    subsampler = Subsampler(budget / image.pixel_count)
    statistics = compute_pair_statistics(selector, subsampler)
    usable_count = max(channel.x_extrema.pixel_count for channel in statistics)
    if budget < image.pixel_count and usable_count < image.pixel_count * parameters.min_usable_fraction:
        subsampler = Subsampler(budget / usable_count, selector.find_usable_pixels)
        scan_blocks(selector.sources, subsampler, label="sampling")
    samples = selector.iter_channels(*subsampler.concatenate_samples())
    channels = [
        pixels.mask_clipped(*channel.active_limits)
        for pixels, channel in zip(samples, statistics, strict=True)
        if channel.moments.has_variance
    ]
    if selector.settings.resolved_method == "robust":
        robust = parameters.robust
        flux_estimates = fit_source_fluxes(selector, statistics, robust.norm, robust.photometry)
        varies = [channel.moments.has_variance for channel in statistics]
        return statistics, *_fit_robust(
            channels, list(compress(flux_estimates, varies)), image.name, parameters
        )
    # The colors of a mosaic have no pixel in common.
    groups = [[pixels] for pixels in channels] if selector.settings.bayer_pattern else [channels]
    fits = [_fit_irmad(group, image.name, parameters) for group in groups]
    convergence = max((state for _, state in fits), key=lambda state: state.iterations)
    return statistics, [estimate for estimates, _ in fits for estimate in estimates], convergence


def _select_usable_pixels(channels: Sequence[PairedPixels], name: str, method: Method) -> list[PairedPixels]:
    usable_channels = [pixels.drop_unusable() for pixels in channels]
    if not all(pixels.compute_moments().has_variance for pixels in usable_channels):
        raise DegenerateImageError(
            t"too few usable pixels have distinct values for {Parameter('method', method)}; "
            t"try {Parameter('method', 'ols')}",
            name,
        )
    return usable_channels


def _fit_robust(
    channels: Sequence[PairedPixels],
    flux_estimates: Sequence[LineEstimate | None],
    name: str,
    parameters: IterativeParameters,
) -> tuple[list[LineEstimate], Convergence]:
    """Fit each channel that has no flux estimate. The counts are those of the lowest inlier fraction."""
    estimates, sample_counts, iteration_count, converged = [], [], 1, True
    for pixels, estimate in zip(channels, flux_estimates, strict=True):
        pixels = pixels.drop_unusable()
        if estimate is None:
            fit = fit_robust_line(_select_usable_pixels([pixels], name, "robust")[0], parameters.robust)
            fraction = fit.inlier_moments.pixel_count / len(pixels.x)
            estimate = LineEstimate(fit.line, fit.inlier_moments, fraction, fits_majority=fraction >= 0.5)
            iteration_count, converged = (
                max(iteration_count, fit.iteration_count),
                converged and fit.converged,
            )
        estimates.append(estimate)
        sample_counts.append(len(pixels.x))
    fraction, sample_count = min(
        zip((estimate.inlier_fraction for estimate in estimates), sample_counts, strict=True)
    )
    return estimates, Convergence(
        iterations=iteration_count,
        converged=converged,
        sampled_pixels=sample_count,
        trusted_pixels=round(fraction * sample_count),
    )


def _fit_irmad(
    channels: Sequence[PairedPixels], name: str, parameters: IterativeParameters
) -> tuple[list[LineEstimate], Convergence]:
    """Select one set of inliers from the pixels that are usable in all channels, then fit each channel."""
    usable = reduce(intersect_masks, [pixels.usable for pixels in channels])
    common_channels = _select_usable_pixels(
        [pixels._replace(usable=usable) for pixels in channels], name, "irmad"
    )
    inlier_indices, convergence = find_unchanged_pixels(common_channels, parameters.irmad)
    estimates = []
    for pixels, common_pixels in zip(channels, common_channels, strict=True):
        moments = common_pixels.select(inlier_indices).compute_moments()
        usable_count = len(pixels.x) if pixels.usable is None else int(np.count_nonzero(pixels.usable))
        line = moments.fit_reduced_major_axis()
        fits_majority = _has_acceptable_median_r2(line, common_pixels, parameters.validation_pixel_count)
        estimates.append(LineEstimate(line, moments, len(inlier_indices) / usable_count, fits_majority))
    return estimates, convergence


def _has_acceptable_median_r2(line: Line, pixels: PairedPixels, sample_size: int) -> bool:
    """Test an r2 based on median absolute deviations. The r2 of the inliers is high by construction."""
    sample = pixels.select(select_stratified_indices(len(pixels.x), sample_size))
    y = sample.y.astype(np.float64)
    residual_scale = compute_upper_median(np.abs(line.compute_residuals(sample.x, y)))
    y_scale = compute_upper_median(np.abs(y - compute_upper_median(y)))
    if not y_scale:  # Most pixels have one value, so the medians say nothing about the others.
        return pixels.compute_moments().r2 >= MIN_ACCEPTABLE_R2
    return residual_scale**2 <= (1 - MIN_ACCEPTABLE_R2) * y_scale**2
