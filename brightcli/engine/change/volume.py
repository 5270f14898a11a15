"""The number of changed pixels in a map: the excess of low p-values over their null distribution.

Over a whole map, chance and model error soon exceed the excess. So the count at the lowest levels, where
both are small, is continued to higher levels only within the map's foreground.
"""

import math
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Block, Box, Source, map_blocks, scan_blocks
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.change.filters import FilterGeometry, filter_separable, get_gaussian_kernels
from brightcli.engine.change.foreground import LEVELS, Foreground
from brightcli.engine.change.histogram import BIN_MAXIMA, EmpiricalCdf, PValueHistogram
from brightcli.engine.change.training import SamplingParameters, TrainingSample
from brightcli.engine.change.windows import Neighborhood, list_neighborhoods
from brightcli.provenance import Provenance
from brightcli.structures import internal_dataclass

_Z_95 = 1.96


@internal_dataclass
class VolumeParameters:
    """Constants of the volume estimate.

    Attributes:
        growth_z_score: The excess still grows between two levels if it gains this many standard deviations.
        max_fused_level: The highest level for a fused map, in which all detectable change lies below it.
        unseen_factor: The interval extends upward by this multiple of the last gain, for the changed pixels
            that look ordinary at every level.
        relative_error: The least half-width of the interval, as a fraction of the estimate.
        uncalibrated_error: This fraction of a map's departure from uniformity can be local, like a change.
        correlation_scale: The sigma of the window in which the variation of counts is measured.
        margin_false_fraction: The margin that fusion adds is measured at the level at which false positives
            are this fraction of the estimate...
        margin_exponent: ...around the p-values below that level to this power. Weaker ones add no margin.
    """

    growth_z_score: float = 2.5
    max_fused_level: float = 0.04
    unseen_factor: float = 4.0
    relative_error: float = 0.03
    uncalibrated_error: float = 0.3
    correlation_scale: float = 4.0
    margin_false_fraction: float = 0.01
    margin_exponent: float = 1.25


class Volume(NamedTuple):
    """An estimated number of changed pixels, and its 95% interval."""

    pixel_count: int
    interval: tuple[int, int]


class MapAnalysis(NamedTuple):
    """The volume of a map, its foreground if it has noise, and its null CDF at `BIN_MAXIMA`."""

    volume: Volume | None
    foreground: Foreground | None = None
    null_cdf: Array = BIN_MAXIMA


class _Excess(NamedTuple):
    """(K - tN) / (1 - t) for the null fraction t at each level, and its variance by chance."""

    counts: Array
    variances: Array

    @classmethod
    def from_counts(cls, counts: Array, null_fractions: Array, inflation: float) -> _Excess:
        """`counts` are those at `LEVELS`, of which the last is N."""
        fractions = null_fractions[:-1].clip(0, 0.99)
        excess = (counts[:-1] - counts[-1] * fractions) / (1 - fractions)
        unchanged_count = max(float(counts[-1] - max(excess.max(), 0)), 1)
        return cls(excess, unchanged_count * inflation * fractions / (1 - fractions))

    def find_plateau(self, z_score: float) -> int:
        """Return the index of the lowest level beyond which the excess does not grow significantly."""
        gains = self.counts[None, :] - self.counts[:, None]
        variances = np.maximum(self.variances[None, :] - self.variances[:, None], 0)
        is_growing = np.triu(gains > z_score * np.sqrt(variances), 1)
        # A small gain far ahead is more likely model error than change.
        is_growing = np.tril(is_growing, 2) | (is_growing & (gains > self.counts[:, None]))
        index = int(is_growing.any(axis=1).argmin())
        return min(index + (index > 0), len(self.counts) - 1)


def analyze_map(
    source: Source, histogram: PValueHistogram, provenance: Provenance, parameters: VolumeParameters
) -> MapAnalysis:
    """Count a map into the empty `histogram`, and estimate its volume.

    The null distribution of a map that is not calibrated is measured on its background.
    """
    foreground = Foreground(FilterGeometry(source.spatial_shape), provenance.calibrated)
    joint = foreground.count_source(source, histogram)
    total = histogram.valid_pixels
    lowest, highest = (round(total * fraction) for fraction in histogram.compute_cdf(np.array([1e-30, 0.99])))
    if lowest == highest:  # A map with no noise has no chance count to subtract.
        return MapAnalysis(Volume(lowest, (lowest, lowest)))
    foreground = foreground.fit(joint.counts, 0 < 2 * provenance.learnt_from < total)
    background_counts, foreground_counts = (
        part.sum(axis=0) for part in np.split(joint.counts, [foreground.first_bin])
    )
    null_fractions, null_cdf = LEVELS, BIN_MAXIMA
    if not provenance.calibrated:
        null_fractions = np.maximum(background_counts / background_counts[-1], LEVELS)
        # Between the counted levels the higher value applies, which errs on the safe side.
        null_cdf = np.where(null_fractions > 1.2 * LEVELS, null_fractions, 0)[
            np.searchsorted(LEVELS, BIN_MAXIMA)
        ]
        null_cdf = np.maximum.accumulate(np.maximum(null_cdf, BIN_MAXIMA))
    inflation = _measure_inflation(source, foreground, parameters.correlation_scale)
    neighborhoods = list_neighborhoods(provenance, source.spatial_shape)

    excess = _Excess.from_counts(foreground_counts, null_fractions, inflation)
    index = excess.find_plateau(parameters.growth_z_score)
    if neighborhoods:
        index = min(index, int(np.searchsorted(LEVELS, parameters.max_fused_level)) - 1)
    count = float(excess.counts[index])
    error = math.hypot(_Z_95 * math.sqrt(excess.variances[index] + 4), parameters.relative_error * count)
    last_gain = max(count - float(excess.counts[max(index - 1, 0)]), 0)
    low, high = count - error, count + error + parameters.unseen_factor * last_gain
    if provenance.calibrated:
        # Chance makes foreground too. The whole map shows that, to the precision of its calibration.
        ratio = max(total / provenance.learnt_from - 1, 0.01) if provenance.learnt_from else 1
        whole = _Excess.from_counts(background_counts + foreground_counts, LEVELS, inflation * ratio)
        counts, deviations = whole.counts[: index + 1], _Z_95 * np.sqrt(whole.variances[: index + 1])
        count = min(count, float(np.max(counts + deviations)))
        low = min(float(np.max(counts - deviations)), count - error)
    else:  # The null distribution of a literal formula differs between the training pixels and the others.
        low -= parameters.uncalibrated_error * total * float(null_fractions[index] - LEVELS[index])
    if neighborhoods and count > 0:
        level = float(np.interp(parameters.margin_false_fraction * count / total, null_cdf, BIN_MAXIMA))
        margin = _count_margin(source, level, level**parameters.margin_exponent, neighborhoods)
        margin = min(margin, int(0.9 * count))
        count, low, high = count - margin, low - 1.25 * margin - 0.1 * count, high - 0.25 * margin
    low, count, high = np.clip([low, count, high], 0, total).tolist()
    return MapAnalysis(Volume(round(count), (math.floor(low), math.ceil(high))), foreground, null_cdf)


def _measure_inflation(source: Source, foreground: Foreground, scale: float) -> float:
    """Return the factor by which spatial correlation raises the variance of counts above the binomial one."""
    sample = TrainingSample.read([source], foreground.geometry, SamplingParameters(1 << 18, 1 << 18))
    background = sample.core & (foreground.find_bins(sample.blocks[0])[1] < foreground.first_bin)
    if not background.any():
        return 1.0
    is_low = sample.blocks[0].fill_invalid(1)[0] <= 0.1
    deviations = (is_low - np.float32(is_low[background].mean())) * background
    kernels = get_gaussian_kernels(sample.geometry.get_sigmas(scale))
    gain = math.prod(float(kernel @ kernel) for kernel in kernels)
    observed, independent = (
        float(np.square(each).sum()) for each in (filter_separable(deviations, kernels), deviations)
    )
    return max(observed / (gain * independent + 1e-12), 1)


def _count_margin(source: Source, level: float, core_level: float, neighborhoods: list[Neighborhood]) -> int:
    """Count the pixels at or below `level`, near one at `core_level`, that `neighborhoods` erode."""

    def dilate(mask: Array) -> Array:
        counts = mask.astype(np.float32)
        for neighborhood in neighborhoods:
            counts = neighborhood.sum_values(counts)
        return np.asarray(counts > 0)

    def select_margin(_: Box, block: Block) -> Block:
        is_margin = block.fill_invalid(1) <= core_level
        if is_margin.any():
            is_above = block.fill_invalid(0) > level
            is_margin = dilate(dilate(is_margin)) & dilate(is_above) & ~is_above
        return Block(block.data, is_margin if block.valid is None else is_margin & block.valid)

    halo = to_shape_zyx(2 * np.sum([neighborhood.radii for neighborhood in neighborhoods], axis=0))
    counter = EmpiricalCdf()
    scan_blocks(map_blocks(select_margin, source, halo=halo), counter, label="measuring")
    return counter.valid_pixels
