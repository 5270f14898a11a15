"""The areas of a map in which low p-values are concentrated. The rest gives the null distribution."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from brightcli.blocks import Array, Block, Box, Consumer, Mask, ShapeZYX, Source, map_blocks, scan_blocks
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.change.filters import BlockFilters, FilterGeometry
from brightcli.engine.change.histogram import BIN_COUNT, BIN_MAXIMA, PValueHistogram, find_value_bins
from brightcli.engine.change.statistics import apply_table, compute_channel_mean, count_values, create_table
from brightcli.structures import internal_dataclass

# The levels at which p-values are counted, and for each of `BIN_MAXIMA`, the first that it is below.
LEVELS = 2.0 ** -np.array([20, 17, 13, 10, 8, 7, 5, 4, 3, 2, 1, 0])
_LEVEL_INDICES = create_table(np.searchsorted(LEVELS, BIN_MAXIMA), np.uint16)
_FIRST_ORDINARY_BIN = int(np.searchsorted(BIN_MAXIMA, LEVELS[0]))
# The pooled statistic is counted in bins of equal width. The last one holds the extreme p-values.
_BIN_COUNT, _BINS_PER_UNIT = 2400, 256


@internal_dataclass
class ForegroundParameters:
    """Constants of the search for the foreground.

    Attributes:
        max_statistic: A pixel contributes at most this value of -ln p.
        max_uncalibrated_statistic: The same for a map whose unchanged pixels can have very low p-values.
        scale: The sigma over which the statistic is pooled.
        margin_radius: The foreground includes this margin.
        outlier_deviations: Pooled values this many standard deviations above the background are foreground.
        max_uniform_level: The background must be uniform at the levels up to this one.
        detected_excess: The map has an excess if a count exceeds its expectation by this fraction plus this
            many binomial standard deviations.
        tolerated_excess: The background is then reduced until no count exceeds these limits.
        sampling_error: The fraction that is added to both if the map was calibrated on other pixels.
    """

    max_statistic: float = 12.0
    max_uncalibrated_statistic: float = 80.0
    scale: float = 2.0
    margin_radius: int = 2
    outlier_deviations: float = 8.0
    max_uniform_level: float = 0.04
    detected_excess: tuple[float, float] = (0.2, 5.0)
    tolerated_excess: tuple[float, float] = (0.04, 1.0)
    sampling_error: float = 0.15


@internal_dataclass
class Foreground:
    """The pixels of a map whose pooled statistic lies in `first_bin` or above.

    Attributes:
        geometry: The geometry of the map.
        is_calibrated: Whether the map is uniform where nothing changed.
        first_bin: By default there is no foreground.
        parameters: The constants.
    """

    geometry: FilterGeometry
    is_calibrated: bool
    first_bin: int = _BIN_COUNT
    parameters: ForegroundParameters = ForegroundParameters()

    @property
    def halo(self) -> ShapeZYX:
        """The halo of `find_bins`."""
        return self.geometry.get_halo((self.parameters.scale,), (self.parameters.margin_radius,))

    @cached_property
    def _statistics(self) -> Array:
        parameters = self.parameters
        limit = parameters.max_statistic if self.is_calibrated else parameters.max_uncalibrated_statistic
        return create_table(np.minimum(-np.log(BIN_MAXIMA), limit))

    def find_bins(self, maps: Block) -> tuple[Array, Array]:
        """Return the bins [C, Z, Y, X] of the p-values `maps`, and those [Z, Y, X] of their local evidence.

        The channels share their validity.
        """
        valid = None if maps.valid is None else maps.valid[0]
        filters = BlockFilters(self.geometry, to_shape_zyx(maps.data.shape[1:]), valid)
        value_bins, scale = find_value_bins(maps.fill_invalid(1)), self.parameters.scale
        pooled = np.sqrt(
            filters.smooth(compute_channel_mean(apply_table(self._statistics, value_bins)), scale)
        )
        # Means near a border scatter more, so they are shrunk toward 1, their expected value.
        pooled -= 1
        filters.apply_inflation(pooled, scale, -0.5)
        pooled += 1
        pooled *= _BINS_PER_UNIT
        bins: Array = pooled.astype(np.uint16)
        for channel in value_bins if self.is_calibrated else ():
            np.maximum(bins, (channel < _FIRST_ORDINARY_BIN) * np.uint16(_BIN_COUNT - 1), out=bins)
        return value_bins, filters.dilate(
            bins if valid is None else bins * valid, self.parameters.margin_radius
        )

    def select_source(self, source: Source) -> Source:
        """Return a lazy view of a single-channel map in which the background is invalid."""

        def select_block(_: Box, block: Block) -> Block:
            is_selected = self.find_bins(block)[1][None] >= self.first_bin
            return Block(block.data, is_selected if block.valid is None else is_selected & block.valid)

        return map_blocks(select_block, source, halo=self.halo)

    def count_source(self, source: Source, histogram: PValueHistogram) -> JointHistogram:
        """Return the joint histogram of a single-channel map, and fill `histogram` in the same scan."""

        def find_block_bins(_: Box, block: Block) -> Block:
            value_bins, bins = self.find_bins(block)
            return Block(np.stack([value_bins[0], bins]), block.valid)

        joint = JointHistogram(histogram)
        bins = map_blocks(find_block_bins, source, halo=self.halo, channel_count=2, dtype=np.uint16)
        scan_blocks(bins, joint, label="counting")
        return joint

    def fit(self, counts: Array, is_sampled: bool) -> Foreground:
        """Return the foreground for the `counts` of a `JointHistogram`.

        The background is the largest low-scoring part of the map that has no outliers and, if the map is
        calibrated, on which it is uniform. It is never empty. `is_sampled` says that the counted pixels are
        not those on which the map was calibrated.
        """
        sizes = np.cumsum(counts[:, -1])
        last_bin = _find_outlier_bin(sizes, self.parameters.outlier_deviations)
        if self.is_calibrated:
            last_bin = min(
                last_bin,
                _find_uniform_bin(np.cumsum(counts, axis=0), is_sampled, self.parameters),
                _BIN_COUNT - 2,
            )
        return replace(self, first_bin=max(last_bin, int(np.searchsorted(sizes, sizes[-1] / 4))) + 1)


class JointHistogram(Consumer[tuple[Array, Array]]):
    """Counts the valid pixels of blocks whose channels are the results of `Foreground.find_bins`.

    The p-values alone are added to `histogram`.
    """

    def __init__(self, histogram: PValueHistogram) -> None:
        self._histogram = histogram
        self._cells = np.zeros(_BIN_COUNT * len(LEVELS), np.int64)

    @property
    def counts(self) -> Array:
        """[bin, level]: the number of p-values in that bin that are below each of `LEVELS`."""
        return np.cumsum(self._cells.reshape(_BIN_COUNT, -1), axis=1)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> tuple[Array, Array]:
        values = block.data if block.valid is None else block.data[:, block.valid[0]]
        cells = apply_table(_LEVEL_INDICES, values[:-1])
        cells += values[-1] * np.uint16(len(LEVELS))
        return count_values(values[:-1], BIN_COUNT), count_values(cells, len(self._cells))

    def merge_result(self, result: tuple[Array, Array], /) -> None:
        self._histogram.merge_result(result[0])
        self._cells += result[1]


def _find_outlier_bin(sizes: Array, deviations: float) -> int:
    """Return the last bin of the background, given the cumulative `sizes` of the bins."""
    # These quantiles lie in the background even if half of the map changed.
    low, center = np.searchsorted(sizes, np.multiply([0.05, 0.3], sizes[-1])).tolist()
    limit = center + deviations * (center - low)
    for _ in range(3):
        size = sizes[min(int(limit), len(sizes) - 1)]
        low, center, high = np.searchsorted(sizes, np.multiply([0.16, 0.5, 0.84], size)).tolist()
        limit = center + deviations * min(high - center, 1.5 * (center - low))
    return int(limit)


def _find_uniform_bin(counts: Array, is_sampled: bool, parameters: ForegroundParameters) -> int:
    """Return the last bin up to which the cumulative `counts` show no excess."""
    is_tested = parameters.max_uniform_level >= LEVELS
    observed, expected = counts[:, is_tested], np.outer(counts[:, -1], LEVELS[is_tested])

    def is_uniform(fraction: float, deviations: float) -> Mask:
        limits = (1 + fraction + is_sampled * parameters.sampling_error) * expected + deviations * np.sqrt(
            expected + 1
        )
        return np.asarray((observed <= limits).all(axis=1))

    if is_uniform(*parameters.detected_excess)[-1]:
        return len(counts)
    return int(np.flatnonzero(is_uniform(*parameters.tolerated_excess)[:-1]).max(initial=0))
