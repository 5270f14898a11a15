"""Exact counts of a p-value map at several significance levels, and their excess over chance."""

from collections.abc import Sequence
from typing import NamedTuple, override

from brightcli.blocks import Block, Box, Consumer, Source, scan_blocks


class LevelCount(NamedTuple):
    """K = `flagged_pixels` of N = `valid_pixels` have a p-value of at most t = `level`, where 0 <= t <= 1."""

    level: float
    flagged_pixels: int
    valid_pixels: int

    @property
    def excess_pixels(self) -> float:
        """(K - tN) / (1 - t), after Bromiley, Thacker and Courtney; 0 if t is 1. It can be negative."""
        if self.level == 1:
            return 0.0
        return (self.flagged_pixels - self.level * self.valid_pixels) / (1 - self.level)

    @property
    def expected_false_pixels(self) -> float:
        """t times the unchanged pixel count, which equals K minus `excess_pixels`."""
        return self.level * (self.valid_pixels - self.excess_pixels)


def count_levels(p_values: Source, levels: Sequence[float]) -> list[LevelCount]:
    """Return the count at each of `levels`, in their order, from one scan of `p_values`."""
    counter = _LevelCounter(levels)
    scan_blocks(p_values, counter, label="counting")
    return [LevelCount(level, counter.counts[level], counter.counts[1]) for level in levels]


class _LevelCounter(Consumer[list[int]]):
    """Counts the valid p-values at or below each level, and at the level 1, which is all of them."""

    def __init__(self, levels: Sequence[float]) -> None:
        self._levels = sorted({1.0, *levels}, reverse=True)
        self.counts = dict.fromkeys(self._levels, 0)

    @override
    def process_block(self, box: Box, block: Block, /, *others: Block) -> list[int]:
        values = block.data if block.valid is None else block.data[:, block.valid[0]]
        counts = [values.size]
        for level in self._levels[1:]:  # in descending order, each comparison has fewer values
            values = values[values <= float(level)]
            counts.append(values.size)
        return counts

    @override
    def merge_result(self, result: list[int], /) -> None:
        for level, count in zip(self._levels, result, strict=True):
            self.counts[level] += count
