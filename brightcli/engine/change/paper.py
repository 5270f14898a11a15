"""Non-parametric image subtraction exactly as Bromiley, Thacker and Courtney published it."""

import numpy as np

from brightcli.blocks import (
    Array,
    Block,
    Box,
    Consumer,
    Source,
    apply_mask,
    intersect_valid_masks,
    map_blocks,
    scan_blocks,
)
from brightcli.engine.change.inputs import ChannelStatistics, Pair, create_no_valid_pixel_error
from brightcli.engine.change.maps import MIN_P_VALUE
from brightcli.settings import Tail
from brightcli.structures import internal_dataclass

DEFAULT_BIN_COUNT = 256


@internal_dataclass
class _Binning:
    """Equal bins over `value_range`; without it, one bin for each 8-bit level."""

    bin_count: int
    value_range: tuple[float, float] | None

    @classmethod
    def fit(cls, source: Source, other: Source, bin_count: int | None) -> _Binning:
        if bin_count is None and source.dtype == np.uint8:
            return cls(DEFAULT_BIN_COUNT, None)
        statistics = ChannelStatistics(1)
        scan_blocks([source, other], statistics, label="measuring the range")
        return cls(
            bin_count or DEFAULT_BIN_COUNT, (float(statistics.minimum[0]), float(statistics.maximum[0]))
        )

    def find_bins(self, block: Block) -> Array:
        if self.value_range is None:
            return block.data.astype(np.int32)
        low, high = self.value_range
        positions = np.subtract(block.fill_invalid(0), low, dtype=np.float64)
        positions *= self.bin_count
        positions /= (high - low) or 1
        return np.asarray(positions.clip(0, self.bin_count - 1), np.int32)


class _CellCounter(Consumer[Array]):
    def __init__(self, cell_count: int) -> None:
        self.counts = np.zeros(cell_count, np.int64)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> Array:
        return block.data.ravel() if block.valid is None else block.data[block.valid]

    def merge_result(self, result: Array, /) -> None:
        self.counts += np.bincount(result, minlength=len(self.counts))


def compute_paper_map(
    pair: Pair, tail: Tail, bin_count: int | None, training_mask: Source | None
) -> tuple[Source, int]:
    """Return the p-values of a single-channel pair, and the number of pixels in its scattergram."""
    columns = _Binning.fit(pair.before, pair.after, bin_count)
    rows = _Binning.fit(pair.after, pair.before, bin_count)

    def find_cells(_: Box, before: Block, after: Block) -> Block:
        indices = columns.find_bins(before) * rows.bin_count + rows.find_bins(after)
        return Block(indices, intersect_valid_masks(before, after))

    cells = map_blocks(find_cells, pair.before, pair.after, dtype=np.int32)
    counter = _CellCounter(rows.bin_count**2)
    scan_blocks(apply_mask(cells, training_mask), counter, label="counting")
    if not counter.counts.any():
        raise create_no_valid_pixel_error(training_mask or pair.before)
    columns_of_counts = counter.counts.reshape(-1, rows.bin_count)
    table = np.array([_compute_p_values(counts, tail) for counts in columns_of_counts], np.float32).ravel()
    p_values = map_blocks(lambda _, block: Block(table.take(block.data), block.valid), cells)
    return p_values, int(counter.counts.sum())


def _compute_p_values(counts: Array, tail: Tail) -> Array:
    """Return the p-value of each cell of one column."""
    if tail == "darker":
        sums = np.cumsum(counts)
    elif tail == "brighter":
        sums = counts.sum() - np.cumsum(counts) + counts
    else:
        ranked = np.sort(counts)
        smaller_sums = np.cumsum(ranked) - ranked
        sums = smaller_sums[np.searchsorted(ranked, counts)]
    fractions = sums / max(int(counts.sum()), 1)
    return np.asarray(np.maximum(fractions, MIN_P_VALUE))
