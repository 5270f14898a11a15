"""The fit of an image to a reference, by any method."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from brightcli.blocks import Source, sample_patches
from brightcli.engine.normalization.contrast import ContrastParameters, measure_contrast_pairs
from brightcli.engine.normalization.moments import Line, Moments
from brightcli.engine.normalization.mosaic import split_colors
from brightcli.engine.normalization.pair_statistics import PairStatistics, compute_pair_statistics
from brightcli.engine.normalization.result import (
    IDENTITY_FIT,
    MIN_ACCEPTABLE_R2,
    MIN_MEANINGFUL_R2,
    ChannelFit,
    Convergence,
    ImageFit,
    LineEstimate,
)
from brightcli.engine.normalization.selection import PairSelector
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.engine.normalization.transform import transform_source
from brightcli.errors import DegenerateImageError, Message, Parameter, PoorFitWarning

if TYPE_CHECKING:
    from brightcli.engine.normalization.iterative import IterativeParameters

_CLOSED_FORM_ESTIMATORS = {
    "ols": Moments.fit_least_squares,
    "orthogonal": Moments.fit_reduced_major_axis,
    "moments": Moments.fit_matching_moments,
    "contrast": Moments.fit_matching_moments,  # Unless the signal can be separated from the noise.
}
# A correlation within this many standard errors of 0 is not significant.
MIN_CORRELATION_Z_SCORE = 4
# The number of pixels from which the statistics of a local fit are computed.
LOCAL_SAMPLE_SIZE = 1 << 18


def fit_pair(
    reference: Source,
    image: Source,
    settings: NormalizeSettings,
    *,
    mask: Source | None = None,
    weights: Source | None = None,
    blank_channels: Collection[int] = (),
    iterative_parameters: IterativeParameters | None = None,
) -> ImageFit:
    """Fit, for each channel, the line that maps `image` to the brightness of `reference`.

    A channel that is constant in either image, or unrelated between them, gets a gain of 1 and a warning.

    Args:
        reference: The target image.
        image: An image with the same spatial shape and channel count.
        settings: The method and the pixel selection.
        mask: Only pixels that are nonzero here enter the fit.
        weights: Nonnegative weights, with one channel or one per image channel.
        blank_channels: The indices of channels to leave unchanged, without a warning.
        iterative_parameters: The tuning constants of the methods "robust" and "irmad".

    Raises:
        ShapeMismatchError: The shapes or channel counts are incompatible.
        DegenerateImageError: Too few pixels are usable, or every channel is constant or unrelated.
        BrightcliError: A weight is negative, or the values are too large to square.
    """
    pattern = settings.bayer_pattern
    selector = PairSelector(
        split_colors(reference, pattern), split_colors(image, pattern), settings, mask, weights
    )
    statistics, estimates, convergence = _estimate_lines(selector, iterative_parameters)
    is_related = [
        channel.moments.has_variance and (settings.paper or _is_correlated(channel, estimate))
        for channel, estimate in zip(statistics, estimates, strict=True)
    ]
    if settings.resolved_method == "contrast" or not (settings.pairs_pixels or all(is_related)):
        _compare_contrasts(selector, statistics, estimates, is_related)
    for index, channel in enumerate(statistics):
        if not is_related[index]:
            estimates[index] = LineEstimate(channel.moments.fit_offset(1.0), channel.moments)
    local_coefficients = None
    if settings.local is not None:
        from brightcli.engine.normalization.local import fit_local

        lines = [estimate.line for estimate in estimates]
        local_coefficients, window_r2 = fit_local(selector, statistics, lines, settings.local)
        is_related = [
            related or r2 >= MIN_ACCEPTABLE_R2 for related, r2 in zip(is_related, window_r2, strict=True)
        ]
    if not any(is_related):
        raise _create_unrelated_error(selector, statistics)
    channels = tuple(
        IDENTITY_FIT
        if index in blank_channels
        else ChannelFit.from_moments(
            estimate.line,
            estimate.moments,
            pixel_count=round(estimate.inlier_fraction * channel.moments.pixel_count),
            valid_count=channel.valid_count,
        )
        for index, (estimate, channel) in enumerate(zip(estimates, statistics, strict=True))
    )
    fit = ImageFit(channels, convergence, local_coefficients=local_coefficients)
    if local_coefficients:
        fit = replace(fit, channels=_evaluate_local_fit(selector, statistics, fit))
    fits_majority = bool(local_coefficients) or all(estimate.fits_majority for estimate in estimates)
    unrelated = [
        index for index, related in enumerate(is_related) if not related and index not in blank_channels
    ]
    messages = _iter_warning_messages(settings, fit, unrelated, fits_majority)
    warnings = tuple(PoorFitWarning(message, image.name) for message in messages)
    return replace(fit, warnings=warnings, bayer_pattern=pattern)


def _estimate_lines(
    selector: PairSelector, iterative_parameters: IterativeParameters | None
) -> tuple[list[PairStatistics], list[LineEstimate], Convergence | None]:
    """Return the statistics and the estimate of each channel. A constant channel gets a gain of 1."""
    method = selector.settings.resolved_method
    if method in _CLOSED_FORM_ESTIMATORS:
        statistics, convergence = compute_pair_statistics(selector), None
        estimates = [
            LineEstimate(_CLOSED_FORM_ESTIMATORS[method](channel.moments), channel.moments)
            for channel in statistics
            if channel.moments.has_variance
        ]
    else:
        from brightcli.engine.normalization.iterative import fit_iteratively

        statistics, estimates, convergence = fit_iteratively(selector, iterative_parameters)
    for index, channel in enumerate(statistics):
        if not channel.moments.has_variance:
            estimates.insert(index, LineEstimate(channel.moments.fit_offset(1.0), channel.moments))
    return statistics, estimates, convergence


def _is_correlated(channel: PairStatistics, estimate: LineEstimate) -> bool:
    """Return whether the pixels support the line. A negative gain requires a strong correlation."""
    # A minority of the pixels is correlated by construction, even in unrelated images.
    moments = estimate.moments if estimate.fits_majority else channel.moments
    if moments.r2 >= MIN_ACCEPTABLE_R2:
        return True
    min_r2 = max(MIN_MEANINGFUL_R2, MIN_CORRELATION_Z_SCORE**2 / moments.pixel_count)
    return estimate.line.a > 0 and moments.r2 >= min_r2


def _compare_contrasts(
    selector: PairSelector,
    statistics: Sequence[PairStatistics],
    estimates: list[LineEstimate],
    is_related: list[bool],
) -> None:
    """Update `estimates` and `is_related` for a method that needs a signal in both images, anywhere."""
    limits = [channel.active_limits for channel in statistics]
    for index, pair in enumerate(measure_contrast_pairs(selector, limits, ContrastParameters())):
        if statistics[index].moments.has_variance and not pair.has_blank_image:
            is_related[index] = True
            if selector.settings.resolved_method == "contrast" and (line := pair.fit_line()):
                estimates[index] = estimates[index]._replace(line=line)


def _evaluate_local_fit(
    selector: PairSelector, statistics: Sequence[PairStatistics], fit: ImageFit
) -> tuple[ChannelFit, ...]:
    """Return the channels of `fit` with the r2 and the errors of the local coefficients, from a sample."""
    result = transform_source(selector.image, fit, "float64")
    *blocks, result_block = sample_patches(*selector.sources, result, budget=LOCAL_SAMPLE_SIZE)
    channels = []
    for index, pixels in enumerate(selector.iter_channels(*blocks)):
        pixels = pixels.mask_clipped(*statistics[index].active_limits)
        moments = pixels._replace(x=result_block.data[index].ravel()).drop_unusable().compute_moments()
        rmse_after = moments.compute_rmse(Line(1.0, 0.0)) if moments.total_weight else math.nan
        rmse_before = statistics[index].moments.compute_rmse(Line(1.0, 0.0))
        channels.append(
            replace(fit.channels[index], r2=moments.r2, rmse_before=rmse_before, rmse_after=rmse_after)
        )
    return tuple(channels)


def _create_unrelated_error(
    selector: PairSelector, statistics: Sequence[PairStatistics]
) -> DegenerateImageError:
    r2 = max(channel.moments.r2 for channel in statistics if channel.moments.has_variance)
    remedy: Message = "one of the two contains only noise"
    if selector.settings.pairs_pixels:
        remedy = t"check that neither is blank, or {_format_remedy(selector.settings)}"
    return DegenerateImageError(
        t"no gain relates the image to {selector.reference.name} (r2 is {r2:.2g}); {remedy}",
        selector.image.name,
    )


def _format_remedy(settings: NormalizeSettings) -> Message:
    remedy = t"try {Parameter('method', 'contrast')} if the content moves or is noisy"
    if settings.resolved_method != "robust":
        remedy += t", {Parameter('method', 'robust')} if part of it changed"
    if settings.mode == "pair" and settings.local is None:
        remedy += t", {Parameter('local')} if the illumination is uneven"
    return remedy


def _iter_warning_messages(
    settings: NormalizeSettings, fit: ImageFit, unrelated: Sequence[int], fits_majority: bool
) -> Iterator[Message]:
    def format_location(indices: Iterable[int]) -> str:
        return f" in channel {', '.join(map(str, indices))}" if len(fit.channels) > 1 else ""

    if unrelated:
        yield (
            f"the image and the reference are constant or unrelated{format_location(unrelated)}, "
            "so the gain there is 1 and only the mean is matched"
        )
    if not settings.pairs_pixels:
        return
    method, convergence = settings.resolved_method, fit.convergence
    remedy = _format_remedy(settings)
    fits = {index: channel for index, channel in enumerate(fit.channels) if index not in unrelated}
    if inverted := {
        index: channel.a for index, channel in fits.items() if channel.a <= 0 and not settings.local
    }:
        gain, location = min(inverted.values()), format_location(inverted)
        yield t"the gain is {gain:.3g}{location}, which inverts the image or removes its contrast; {remedy}"
    elif low_r2 := {index: channel.r2 for index, channel in fits.items() if channel.r2 < MIN_ACCEPTABLE_R2}:
        r2, location = min(low_r2.values()), format_location(low_r2)
        yield t"r2 is only {r2:.2f}{location}, so the fit is unreliable; {remedy}"
    elif not fits_majority:
        yield t"most pixels are far from the fitted line, so the fit may be unreliable; {remedy}"
    if convergence and not convergence.converged:
        alternative = Parameter("method", "irmad" if method == "robust" else "robust")
        yield t"the {method} fit did not converge in {convergence.iterations} iterations; try {alternative}"
