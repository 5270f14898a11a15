"""Detection of clipped pixels: saturation or fill values, which form a spike at an end of the histogram."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Mask
from brightcli.engine.normalization.order_statistics import (
    compute_min_spacing,
    count_levels,
    find_weighted_quantile_indices,
)
from brightcli.structures import internal_dataclass


@internal_dataclass
class ClippingParameters:
    """The tuning constants of clipping detection.

    Attributes:
        spike_ratio: An extreme level is clipped if its count exceeds this multiple of the count expected
            from the adjacent levels, plus `spike_margin`. A smaller spike hardly biases the fit.
        spike_margin: A pixel count that keeps random ties in a sparse tail from counting as a spike.
        adjacent_level_count: The expected count is the maximum over this many adjacent levels.
        min_dense_count: If that maximum is lower, the sample is too sparse to contain every level.
        sparse_level_count: In that case, the expected count is the mean density over this many levels.
        isolation_level_count: An extreme level is isolated, as fill values are, if the distance to the
            next level exceeds the span of this many further levels. Its expected count is then 0.
        max_background_quantile_ratio: The lowest level is a dark background if its distance to the median
            is at most this fraction of the distance from the median to the 90th percentile.
        min_unclipped_count: If excluding clipped pixels leaves fewer than this count, the fit includes them.
        min_variance_fraction: A spike that accounts for less of the variance changes the gain by about as
            little, so it does not justify another scan.
        pilot_pixel_count: The size of the sample from which the histogram is estimated.
        max_unsampled_value_count: An image with no more values is its own sample, which is faster.
    """

    spike_ratio: float = 3
    spike_margin: int = 5
    adjacent_level_count: int = 3
    min_dense_count: int = 8
    sparse_level_count: int = 32
    isolation_level_count: int = 8
    max_background_quantile_ratio: float = 0.6
    min_unclipped_count: int = 8
    min_variance_fraction: float = 1e-3
    pilot_pixel_count: int = 1 << 16
    max_unsampled_value_count: int = 1 << 18


class ClippingLimits(NamedTuple):
    """The intensities at which a channel is clipped. An infinite limit means no clipping at that end."""

    low: float = -math.inf
    high: float = math.inf

    def contains(self, values: Array) -> Mask:
        """Return a mask of the `values` that lie strictly between the limits."""
        if self.low == -math.inf:  # Comparing integers with infinity would convert them all to float.
            return values < self.high
        if self.high == math.inf:
            return values > self.low
        return (values > self.low) & (values < self.high)


NO_CLIPPING = ClippingLimits()


class Extrema(NamedTuple):
    """The minimum `low` and maximum `high` of `pixel_count` values, and the number of values at each."""

    pixel_count: int = 0
    low: float = math.inf
    high: float = -math.inf
    low_count: int = 0
    high_count: int = 0

    def merge(self, other: Extrema) -> Extrema:
        """Return the extrema of the union of both sets."""
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Extrema(
            self.pixel_count + other.pixel_count,
            low,
            high,
            sum(extrema.low_count for extrema in (self, other) if extrema.low == low),
            sum(extrema.high_count for extrema in (self, other) if extrema.high == high),
        )

    def select_active_limits(self, limits: ClippingLimits) -> ClippingLimits:
        """Return `limits`, with each limit that excludes no value replaced by infinity."""
        return ClippingLimits(
            limits.low if self.low <= limits.low else -math.inf,
            limits.high if self.high >= limits.high else math.inf,
        )


def find_extrema(values: Array, previous: Extrema | None = None) -> Extrema:
    """Return the extrema of the 1-D array `values`.

    If the result will be merged with `previous`, counts that the merge would discard are left at 0.
    """
    if not values.size:
        return Extrema()
    low, high = values.min().item(), values.max().item()
    low_count = 0 if previous and low > previous.low else int(np.count_nonzero(values == low))
    high_count = 0 if previous and high < previous.high else int(np.count_nonzero(values == high))
    return Extrema(values.size, low, high, low_count, high_count)


@internal_dataclass
class ClippingDetector:
    """Finds the clipping limits of an image.

    Attributes:
        parameters: The tuning constants.
        keep_dark_background: Whether a background at the lowest level counts as data. Moment matching
            requires this, because bleaching moves an increasing number of pixels to that level.
    """

    parameters: ClippingParameters
    keep_dark_background: bool

    def predict_limits(self, sample: Array) -> ClippingLimits:
        """Return the probable limits of a channel, before its extrema are known.

        They are the limits of `sample`, or else 0 and the maximum of an integer type if `sample` does not
        reach those values.
        """
        extrema = find_extrema(sample)
        low, high = self._find_channel_limits(sample, extrema)
        if extrema.low > 0 and low == -math.inf:
            low = 0
        if sample.dtype.kind in "iu" and high == math.inf and extrema.high < np.iinfo(sample.dtype).max:
            high = np.iinfo(sample.dtype).max
        return ClippingLimits(low, high)

    def find_limits(self, samples: Sequence[Array], extrema: Sequence[Extrema]) -> list[ClippingLimits]:
        """Return the limits of each channel, given a 1-D sample of it and the extrema of the full channel.

        A level that is clipped in one channel is also clipped in every channel that has at least half as
        many pixels at that level. Otherwise the fit would shift colors.
        """
        limits = list(map(self._find_channel_limits, samples, extrema, strict=True))
        pairs = list(zip(limits, extrema, strict=True))
        low_spikes = [(limit.low, channel.low_count) for limit, channel in pairs]
        high_spikes = [(limit.high, channel.high_count) for limit, channel in pairs]

        def matches_spike(level: float, count: int, spikes: list[tuple[float, int]]) -> bool:
            return any(level == spike_level and 2 * count >= size for spike_level, size in spikes)

        return [
            ClippingLimits(
                channel.low if matches_spike(channel.low, channel.low_count, low_spikes) else -math.inf,
                channel.high if matches_spike(channel.high, channel.high_count, high_spikes) else math.inf,
            )
            if channel.low < channel.high
            else NO_CLIPPING
            for channel in extrema
        ]

    def _find_channel_limits(self, sample: Array, extrema: Extrema) -> ClippingLimits:
        parameters = self.parameters
        pixel_count, low, high, low_count, high_count = extrema
        if max(low_count, high_count) <= parameters.spike_margin or low == high:
            return NO_CLIPPING
        levels, counts = count_levels(sample)
        step = compute_min_spacing(levels)
        is_interior = ClippingLimits(low, high).contains(levels)
        levels, counts = levels[is_interior], counts[is_interior]
        if not levels.size:
            return NO_CLIPPING

        def is_spike(count: int, distances: Array, level_counts: Array) -> bool:
            expected_count = self._estimate_level_count(distances, level_counts, step)
            threshold = parameters.spike_ratio * expected_count * pixel_count / sample.size
            return count > threshold + parameters.spike_margin

        is_background = self.keep_dark_background and self._is_dark_background(levels - low, counts, step)
        return ClippingLimits(
            low if not is_background and is_spike(low_count, levels - low, counts) else -math.inf,
            high if is_spike(high_count, high - levels[::-1], counts[::-1]) else math.inf,
        )

    def _estimate_level_count(self, distances: Array, counts: Array, step: float) -> float:
        """Return the sample count expected at an unclipped extreme level.

        `distances` (ascending) and `counts` describe the interior levels; `step` is the quantization step.
        """
        parameters = self.parameters
        span = parameters.isolation_level_count
        if len(distances) > span and distances[0] > distances[span] - distances[0]:
            return 0
        max_count = float(counts[: parameters.adjacent_level_count].max())
        if max_count >= parameters.min_dense_count:
            return max_count
        nearest_counts = counts[: parameters.sparse_level_count]
        return float(nearest_counts.sum()) * step / float(distances[len(nearest_counts) - 1])

    def _is_dark_background(self, distances: Array, counts: Array, step: float) -> bool:
        """Return whether the histogram decays from the lowest level, which a fill value does not cause."""
        median, upper_decile = distances[find_weighted_quantile_indices(counts, np.array([0.5, 0.9]))]
        return bool(median - step <= self.parameters.max_background_quantile_ratio * (upper_decile - median))
