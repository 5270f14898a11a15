"""Counts of a map's p-values, from which levels and volumes follow without a sort."""

import numpy as np

from brightcli.blocks import Array, Block, Box, Consumer
from brightcli.engine.change.statistics import count_values

REPORTED_LEVELS = (0.001, 0.01, 0.05, 0.5)
# A bin is the leading 16 bits of a float32: 128 bins for each factor of 2.
_DISCARDED_BIT_COUNT = 16
BIN_COUNT = (int(np.float32(1).view(np.uint32)) >> _DISCARDED_BIT_COUNT) + 1
_LAST_BITS: Array = (np.arange(1, BIN_COUNT + 1, dtype=np.uint32) << _DISCARDED_BIT_COUNT) - 1
# The largest p-value in each bin.
BIN_MAXIMA: Array = np.minimum(_LAST_BITS.view(np.float32), 1).astype(np.float64)


def select_valid_values(block: Block) -> Array:
    """Return the valid values of `block` as a 1-D array."""
    if block.valid is None:
        return block.data.reshape(-1)
    return np.asarray(block.data[np.broadcast_to(block.valid, block.data.shape)])


class EmpiricalCdf(Consumer[list[int]]):
    """The exact fraction of a map at or below each of `REPORTED_LEVELS`."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 + len(REPORTED_LEVELS), np.int64)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> list[int]:
        values = select_valid_values(block)
        return [values.size, *(int(np.count_nonzero(values <= level)) for level in REPORTED_LEVELS)]

    def merge_result(self, result: list[int], /) -> None:
        self._counts += result

    @property
    def valid_pixels(self) -> int:
        """The number of valid values."""
        return int(self._counts[0])

    def compute_fractions(self) -> dict[str, float]:
        """Return the fraction for each level, by the level's text."""
        fractions = (self._counts[1:] / max(self.valid_pixels, 1)).tolist()
        return {f"{level:g}": fraction for level, fraction in zip(REPORTED_LEVELS, fractions, strict=True)}


def find_value_bins(p_values: Array) -> Array:
    """Return the index in `BIN_MAXIMA` of each of the float32 `p_values`, as uint16."""
    return np.asarray(p_values.view(np.uint32) >> _DISCARDED_BIT_COUNT, np.uint16)


class PValueHistogram(Consumer[Array]):
    """The `counts` of the valid p-values in logarithmic bins."""

    def __init__(self) -> None:
        self.counts = np.zeros(BIN_COUNT, np.int64)

    def add_values(self, p_values: Array) -> None:
        """Count the float32 `p_values`."""
        self.counts += count_values(find_value_bins(p_values), BIN_COUNT)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> Array:
        return count_values(find_value_bins(select_valid_values(block)), BIN_COUNT)

    def merge_result(self, result: Array, /) -> None:
        self.counts += result

    @property
    def valid_pixels(self) -> int:
        """The number of valid values."""
        return int(self.counts.sum())

    def compute_cdf(self, levels: Array) -> Array:
        """Return the fraction of values at or below each of `levels`, interpolated within a bin."""
        counts = np.interp(levels, BIN_MAXIMA, np.cumsum(self.counts))
        return np.asarray(counts / max(self.valid_pixels, 1))
