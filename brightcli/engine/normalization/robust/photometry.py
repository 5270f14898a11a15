"""The gain between images of compact sources on a smooth background, by aperture photometry.

Blur changes the peak of a star but conserves its flux. A line through pairs of pixels is therefore biased
by a difference in seeing or focus, and a ratio of fluxes is not.
"""

import math
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Box, Mask
from brightcli.engine.normalization.cells import CellMeans
from brightcli.engine.normalization.moments import Line, compute_moments
from brightcli.engine.normalization.order_statistics import compute_quantile, find_weighted_quantile_indices
from brightcli.engine.normalization.pair_statistics import PairStatistics
from brightcli.engine.normalization.result import LineEstimate
from brightcli.engine.normalization.robust.norms import TukeyBiweight
from brightcli.engine.normalization.selection import PairSelector
from brightcli.structures import internal_dataclass

# The median absolute value of a standard normal variable.
_HALF_NORMAL_MEDIAN = 0.6745


@internal_dataclass
class PhotometryParameters:
    """The tuning constants of aperture photometry. Lengths are in cells, except `cell_size`.

    Attributes:
        min_peak_ratio: Sources are sought only if the maxima of both images are this many standard
            deviations above the mean.
        cell_size: The side of a cell in pixels. It grows to keep the count under `max_cell_count`.
        max_cell_count: A bound on cells times channels, which limits memory.
        background_size: The side of the window over which the background is estimated.
        detection_threshold: A source exceeds the background by this many standard deviations in both images.
        background_threshold: Cells further from the background in either image are not part of it.
        aperture_margin: The distance by which an aperture extends beyond the detected cells.
        max_source_area: A source with more detected cells is not compact.
        min_source_count: With fewer usable sources, pixels are fitted instead.
        min_covariance_fraction: Likewise if compact sources account for less of the images' covariance.
        flux_tolerance: The relative error of a flux ratio apart from background noise. It keeps the
            brightest source from dominating.
    """

    min_peak_ratio: float = 6
    cell_size: int = 4
    max_cell_count: int = 1 << 21
    background_size: int = 25
    detection_threshold: float = 5
    background_threshold: float = 3
    aperture_margin: float = 1.5
    max_source_area: int = 1024
    min_source_count: int = 3
    min_covariance_fraction: float = 0.5
    flux_tolerance: float = 0.03


class _Excess(NamedTuple):
    """The cells of an image minus its background, and the standard deviation of the background."""

    values: Array
    noise: float


def fit_source_fluxes(
    selector: PairSelector,
    statistics: list[PairStatistics],
    norm: TukeyBiweight,
    parameters: PhotometryParameters,
) -> list[LineEstimate | None]:
    """Return a line for each channel that consists of compact sources, and None for each other channel.

    The gain is the robust mean of the sources' flux ratios, and the offset matches the backgrounds.
    Weights apply to single pixels, so a weighted pair has no such channel.
    """
    candidates = [_has_peaks(channel, parameters.min_peak_ratio) for channel in statistics]
    if selector.is_weighted or not any(candidates):
        return [None] * len(statistics)
    value_count = selector.image.pixel_count * len(statistics)
    side = max(parameters.cell_size, math.ceil(math.sqrt(value_count / parameters.max_cell_count)))
    cells = CellMeans(selector, [channel.active_limits for channel in statistics], (1, side, side))
    means = cells.read(Box.from_shape(cells.spatial_shape)).data
    channels = means.reshape(len(statistics), 3, -1, means.shape[-1])
    return [
        _fit_channel(x, y, coverage, norm, parameters) if is_candidate else None
        for (x, y, coverage), is_candidate in zip(channels, candidates, strict=True)
    ]


def _has_peaks(channel: PairStatistics, min_ratio: float) -> bool:
    moments = channel.moments
    return (
        moments.has_variance
        and channel.x_extrema.high - moments.mean_x > min_ratio * moments.std_x
        and channel.y_extrema.high - moments.mean_y > min_ratio * moments.std_y
    )


def _fit_channel(
    x: Array, y: Array, coverage: Array, norm: TukeyBiweight, parameters: PhotometryParameters
) -> LineEstimate | None:
    import cv2

    has_data = coverage > 0
    is_background = has_data
    for _ in range(4):  # Sigma clipping. One mask for both images keeps the subtraction linear.
        x_excess, y_excess = (_subtract_background(image, is_background, parameters) for image in (x, y))
        if not (x_excess.noise and y_excess.noise):
            return None
        x_scores, y_scores = x_excess.values / x_excess.noise, y_excess.values / y_excess.noise
        max_scores = np.maximum(np.abs(x_scores), np.abs(y_scores))
        is_background = has_data & (max_scores < parameters.background_threshold)
        if not is_background.any():
            return None
    is_detected = has_data & (np.minimum(x_scores, y_scores) > parameters.detection_threshold)
    if not is_detected.any():
        return None
    distances, nearest_labels = cv2.distanceTransformWithLabels(
        (~is_detected).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_CCOMP
    )
    labels = np.where(distances <= parameters.aperture_margin, nearest_labels, 0)

    def sum_apertures(values: Array) -> Array:
        return np.bincount(labels.ravel(), values.ravel())[1:]

    is_compact = sum_apertures(is_detected) <= parameters.max_source_area
    covariances = sum_apertures(x_excess.values * y_excess.values * has_data)
    total_covariance = compute_moments(x[has_data], y[has_data]).sum_xy
    # An aperture with a saturated or invalid pixel has lost part of its flux.
    is_incomplete = (
        coverage < compute_quantile(coverage[has_data], 0.01) if coverage.max() < 1 else coverage < 1
    )
    x_fluxes, y_fluxes = sum_apertures(x_excess.values), sum_apertures(y_excess.values)
    is_usable = is_compact & (sum_apertures(is_incomplete) == 0) & (np.minimum(x_fluxes, y_fluxes) > 0)
    if (
        np.count_nonzero(is_usable) < parameters.min_source_count
        or covariances[is_compact].sum() < parameters.min_covariance_fraction * total_covariance
    ):
        return None

    areas = sum_apertures(has_data)
    gain, is_inlier = _estimate_flux_ratio(
        _Excess(x_fluxes[is_usable], x_excess.noise),
        _Excess(y_fluxes[is_usable], y_excess.noise),
        areas[is_usable],
        norm,
        parameters.flux_tolerance,
    )
    inlier_labels = np.flatnonzero(is_usable)[is_inlier] + 1
    is_fitted = is_background | np.isin(labels, inlier_labels)
    offset = compute_quantile(y[is_background] - gain * x[is_background], 0.5)
    in_aperture = is_fitted & (labels > 0)
    return LineEstimate(
        Line(gain, offset),
        compute_moments(x[in_aperture], y[in_aperture]),
        inlier_fraction=float(coverage[is_fitted].sum() / coverage.sum()),
        fits_majority=2 * len(inlier_labels) >= len(is_inlier),
    )


def _subtract_background(image: Array, is_background: Mask, parameters: PhotometryParameters) -> _Excess:
    import cv2

    window = (parameters.background_size, parameters.background_size)
    deviations = image - compute_quantile(image[is_background], 0.5)
    sums = cv2.blur(deviations * is_background, window)
    counts = cv2.blur(is_background.astype(np.float64), window)
    excess = deviations - sums / np.maximum(counts, 1e-6)
    noise = compute_quantile(np.abs(excess[is_background]), 0.5) / _HALF_NORMAL_MEDIAN
    return _Excess(excess, noise)


def _estimate_flux_ratio(
    x: _Excess, y: _Excess, areas: Array, norm: TukeyBiweight, tolerance: float
) -> tuple[float, Mask]:
    """Return the biweight mean of the ratios of the fluxes `y` to `x`, and the mask of the inliers."""
    log_ratios = np.log(y.values / x.values)
    relative_variances = np.square(x.noise / x.values) + np.square(y.noise / y.values)
    variances = areas * relative_variances + tolerance**2
    order = np.argsort(log_ratios)
    median = log_ratios[order[find_weighted_quantile_indices(1 / variances[order], np.array(0.5))]]
    squared_residuals = np.square(log_ratios - median)
    dispersion = compute_quantile(squared_residuals / variances, 0.5) / _HALF_NORMAL_MEDIAN**2
    weights = norm.compute_weights(squared_residuals, variances * max(dispersion, 1)) / variances
    return math.exp(np.average(log_ratios, weights=weights)), weights > 0
