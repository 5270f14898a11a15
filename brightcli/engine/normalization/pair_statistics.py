"""The scan of an image and its reference that computes each channel's moments without clipped pixels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from brightcli.blocks import Block, Box, Consumer, sample_patches, scan_blocks
from brightcli.engine.normalization.clipping import (
    NO_CLIPPING,
    ClippingDetector,
    ClippingLimits,
    ClippingParameters,
    Extrema,
    find_extrema,
)
from brightcli.engine.normalization.moments import Moments
from brightcli.engine.normalization.selection import NODATA_TERM, PairSelector
from brightcli.errors import BrightcliError, DegenerateImageError, InterfaceText, Parameter

# The limits of the image and of the reference.
type PairLimits = tuple[ClippingLimits, ClippingLimits]

_NO_PAIR_CLIPPING: PairLimits = (NO_CLIPPING, NO_CLIPPING)


class PairStatistics(NamedTuple):
    """The statistics of one channel of an image (x) and its reference (y).

    Attributes:
        limits: The clipping limits that the scan applied.
        valid_count: The number of valid pixels.
        moments: The moments of the usable pixels within `limits`.
        x_extrema, y_extrema: The extrema of all usable pixels, including clipped ones.
    """

    limits: PairLimits
    valid_count: int = 0
    moments: Moments = Moments()
    x_extrema: Extrema = Extrema()
    y_extrema: Extrema = Extrema()

    @property
    def active_limits(self) -> PairLimits:
        """`limits`, without those that exclude no pixel."""
        x_limits, y_limits = self.limits
        return self.x_extrema.select_active_limits(x_limits), self.y_extrema.select_active_limits(y_limits)


def compute_pair_statistics(selector: PairSelector, *consumers: Consumer[Any]) -> list[PairStatistics]:
    """Return the statistics of each channel. Clipped pixels are excluded unless `settings.paper` is set.

    Args:
        selector: The images and the pixel selection.
        consumers: These take part in the first scan of `selector.sources`.

    Raises:
        DegenerateImageError: A channel has no usable pixel, or every channel is constant in either image.
        BrightcliError: A weight is negative, or the moments overflow.
    """
    if selector.settings.paper:
        channels = _scan_pair(selector, [_NO_PAIR_CLIPPING] * selector.image.channel_count, *consumers)
    else:
        channels = _scan_unclipped_pixels(selector, ClippingParameters(), *consumers)
    _validate_statistics(selector, channels)
    return channels


def create_constant_image_error(name: str) -> DegenerateImageError:
    """Return the error for the image `name`, all of whose channels are constant."""
    return DegenerateImageError(
        "the image is constant over the pixels in the fit, so the gain is undefined", name
    )


def _validate_statistics(selector: PairSelector, channels: Sequence[PairStatistics]) -> None:
    image_name, reference_name = selector.image.name, selector.reference.name
    for index, channel in enumerate(channels):
        location = f" in channel {index}" if len(channels) > 1 else ""
        if not channel.valid_count:
            raise DegenerateImageError(
                t"no valid pixel in common with {reference_name}{location}; "
                t"check {Parameter('mask')} and {NODATA_TERM}",
                image_name,
            )
        if not channel.moments.pixel_count:
            raise DegenerateImageError(
                t"no pixel has a positive weight{location}; "
                t"check {Parameter('weights')}, {Parameter('ignore_below')} and {Parameter('ignore_above')}",
                image_name,
            )
        if not all(map(math.isfinite, channel.moments)):
            remedy = InterfaceText("specify them with --nodata", "replace them with NaN")
            raise BrightcliError(
                t"the squares of values in this image or in {reference_name} overflow float64; "
                t"if they are fill values, {remedy}",
                image_name,
            )
    if not any(channel.moments.has_variance for channel in channels):
        image_varies = any(channel.moments.sum_xx > 0 for channel in channels)
        raise create_constant_image_error(reference_name if image_varies else image_name)


def _scan_unclipped_pixels(
    selector: PairSelector, parameters: ClippingParameters, *consumers: Consumer[Any]
) -> list[PairStatistics]:
    """Return statistics that exclude clipped pixels.

    The clipping limits depend on the extrema, which require a full scan. The first scan therefore uses
    limits predicted from a pilot sample, and is repeated only if the prediction was wrong.
    """
    image = selector.image
    is_small = image.pixel_count * image.channel_count <= parameters.max_unsampled_value_count
    budget = image.pixel_count if is_small else parameters.pilot_pixel_count
    pilot_blocks = sample_patches(*selector.sources, budget=budget)
    samples = [pixels.drop_unusable() for pixels in selector.iter_channels(*pilot_blocks)]
    detector = ClippingDetector(parameters, keep_dark_background=not selector.settings.pairs_pixels)
    limits = [(detector.predict_limits(sample.x), detector.predict_limits(sample.y)) for sample in samples]
    channels = _scan_pair(selector, limits, *consumers)

    x_limits = detector.find_limits(
        [sample.x for sample in samples], [channel.x_extrema for channel in channels]
    )
    y_limits = detector.find_limits(
        [sample.y for sample in samples], [channel.y_extrema for channel in channels]
    )
    limits = [
        _drop_negligible_limits(channel, (x, y), parameters.min_variance_fraction)
        for channel, x, y in zip(channels, x_limits, y_limits, strict=True)
    ]
    channels = _update_limits(selector, channels, limits)

    def can_fit(moments: Moments) -> bool:
        return moments.has_variance and moments.pixel_count >= parameters.min_unclipped_count

    limits = [
        channel.active_limits if can_fit(channel.moments) else _NO_PAIR_CLIPPING for channel in channels
    ]
    return _update_limits(selector, channels, limits)


def _drop_negligible_limits(
    channel: PairStatistics, limits: PairLimits, min_variance_fraction: float
) -> PairLimits:
    """Return `limits` without those that were not predicted and whose pixels hardly affect the variance."""
    moments = channel.moments

    def filter_limits(
        detected: ClippingLimits, predicted: ClippingLimits, extrema: Extrema, mean: float, sum_squares: float
    ) -> ClippingLimits:
        threshold = min_variance_fraction * sum_squares * moments.pixel_count / (moments.total_weight or 1)

        def should_keep(level: float, predicted_level: float, count: int) -> bool:
            return level == predicted_level or count * (level - mean) * (level - mean) > threshold

        return ClippingLimits(
            detected.low if should_keep(detected.low, predicted.low, extrema.low_count) else -math.inf,
            detected.high if should_keep(detected.high, predicted.high, extrema.high_count) else math.inf,
        )

    return (
        filter_limits(limits[0], channel.limits[0], channel.x_extrema, moments.mean_x, moments.sum_xx),
        filter_limits(limits[1], channel.limits[1], channel.y_extrema, moments.mean_y, moments.sum_yy),
    )


def _update_limits(
    selector: PairSelector, channels: list[PairStatistics], limits: list[PairLimits]
) -> list[PairStatistics]:
    """Return the statistics within `limits`. The images are scanned again only if `channels` used others."""
    if [channel.active_limits for channel in channels] == limits:
        return channels
    return _scan_pair(selector, limits)


def _scan_pair(
    selector: PairSelector, limits: list[PairLimits], *consumers: Consumer[Any]
) -> list[PairStatistics]:
    accumulator = _StatisticsAccumulator(selector, limits)
    scan_blocks(selector.sources, accumulator, *consumers, label="fitting")
    return accumulator.channels


class _StatisticsAccumulator(Consumer[list[PairStatistics]]):
    def __init__(self, selector: PairSelector, limits: list[PairLimits]) -> None:
        self._selector = selector
        self.channels = [PairStatistics(channel_limits) for channel_limits in limits]

    def process_block(self, box: Box, block: Block, /, *others: Block) -> list[PairStatistics]:
        results = []
        for total, pixels in zip(self.channels, self._selector.iter_channels(block, *others), strict=True):
            pixels = pixels.drop_unusable()
            statistics = PairStatistics(
                total.limits,
                pixels.valid_count,
                x_extrema=find_extrema(pixels.x, total.x_extrema),
                y_extrema=find_extrema(pixels.y, total.y_extrema),
            )
            unclipped = pixels.mask_clipped(*statistics.active_limits).drop_unusable()
            results.append(statistics._replace(moments=unclipped.compute_moments()))
        return results

    def merge_result(self, result: list[PairStatistics], /) -> None:
        self.channels = [
            PairStatistics(
                total.limits,
                total.valid_count + addend.valid_count,
                total.moments.merge(addend.moments),
                total.x_extrema.merge(addend.x_extrema),
                total.y_extrema.merge(addend.y_extrema),
            )
            for total, addend in zip(self.channels, result, strict=True)
        ]
