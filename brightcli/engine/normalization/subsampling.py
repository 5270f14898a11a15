"""Stratified subsampling of single pixels. Unlike patches, it covers sparse features and small masks."""

import math
from collections.abc import Callable

import numpy as np

from brightcli.blocks import Array, Block, Box, Consumer, Mask
from brightcli.blocks.sampling import generate_stratified_positions


def select_stratified_indices(size: int, max_count: int) -> Array:
    """Return at most `max_count` ascending indices below `size`, evenly distributed but not periodic."""
    if size <= max_count:
        return np.arange(size)
    positions = generate_stratified_positions(max_count) * (size / max_count)
    return positions.astype(np.intp)


class Subsampler(Consumer[list[Block]]):
    """Collects the same stratified subsample from each source of a scan.

    Args:
        fraction: The fraction of the candidate pixels to keep. All are kept if it is 1 or more.
        find_candidates: A function of one block per source that returns a 1-D mask of the candidates, or
            None for all pixels. By default, all pixels are candidates.
    """

    def __init__(self, fraction: float, find_candidates: Callable[..., Mask | None] | None = None) -> None:
        self._fraction = fraction
        self._find_candidates = find_candidates
        self._results: list[list[Block]] = []

    def process_block(self, box: Box, block: Block, /, *others: Block) -> list[Block]:
        candidates = self._find_candidates(block, *others) if self._find_candidates else None
        candidate_count = box.size if candidates is None else int(np.count_nonzero(candidates))
        indices = select_stratified_indices(candidate_count, math.ceil(candidate_count * self._fraction))
        if candidates is not None:
            indices = np.flatnonzero(candidates)[indices]
        return [_select_pixels(source_block, indices) for source_block in (block, *others)]

    def merge_result(self, result: list[Block], /) -> None:
        self._results.append(result)

    def concatenate_samples(self) -> list[Block]:
        """Return the subsample of each source as a block [C, 1, 1, N] with a validity mask of that shape."""
        return [
            Block(*(np.concatenate(arrays, axis=1)[:, None, None] for arrays in zip(*blocks, strict=True)))
            for blocks in zip(*self._results, strict=True)
        ]


def _select_pixels(block: Block, indices: Array) -> Block:
    """Return the values and validity [C, N] at the flattened pixel `indices`."""
    data = block.data.reshape(len(block.data), -1).take(indices, axis=1)
    valid = True if block.valid is None else block.valid.reshape(len(block.valid), -1).take(indices, axis=1)
    return Block(data, np.broadcast_to(valid, data.shape))
