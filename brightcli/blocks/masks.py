"""Converts images to binary masks, and intersects masks."""

from collections.abc import Sequence

import numpy as np

from brightcli.blocks.executor import Consumer, scan_blocks
from brightcli.blocks.geometry import Box
from brightcli.blocks.lazy import map_blocks
from brightcli.blocks.source import Block, Source, require_same_shape

# Resampling leaves errors of a few units in the last place of float32 where a mask is zero.
ROUNDOFF_TOLERANCE = 1e-6


class _MaxMagnitude(Consumer[float]):
    value = 0.0

    def process_block(self, box: Box, block: Block, /, *others: Block) -> float:
        magnitudes = np.abs(block.fill_invalid(0))
        return float(magnitudes.max())

    def merge_result(self, result: float, /) -> None:
        self.value = max(self.value, result)


def remove_roundoff(source: Source) -> Source:
    """Return a view of `source` in which round-off errors are 0. A float source is scanned once.

    The tolerance is `ROUNDOFF_TOLERANCE`, times the largest magnitude in `source` if that is below 1.
    """
    if source.dtype.kind != "f":
        return source
    max_magnitude = _MaxMagnitude()
    scan_blocks(source, max_magnitude, label="reading the mask")
    tolerance = ROUNDOFF_TOLERANCE * min(max_magnitude.value, 1)

    def round_block(_: Box, block: Block) -> Block:
        is_roundoff = np.abs(block.data) <= tolerance
        return Block(np.where(is_roundoff, 0, block.data), block.valid)

    return map_blocks(round_block, source, channel_count=source.channel_count, dtype=source.dtype)


def intersect_masks(masks: Sequence[Source]) -> Source:
    """Return a lazy mask of the pixels that are inside all `masks`, as `apply_mask` defines it.

    Raises:
        ShapeMismatchError: The spatial shapes differ.
    """
    if len(masks) == 1:
        return masks[0]
    require_same_shape(*masks)

    def intersect_blocks(box: Box, *blocks: Block) -> Block:
        inside = np.ones((1, *box.shape), bool)
        for block in blocks:
            inside &= block.fill_invalid(0).any(axis=0)
        return Block(inside.view(np.uint8))

    return map_blocks(intersect_blocks, *masks, dtype=np.uint8)
