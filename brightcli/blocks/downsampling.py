"""Downsampling of an image of any size, in one scan."""

from typing import Literal, NamedTuple

import numpy as np

from brightcli.blocks.executor import Consumer, scan_blocks
from brightcli.blocks.geometry import Box, ShapeZYX, count_tiles, to_shape_zyx
from brightcli.blocks.lazy import crop_source, map_blocks
from brightcli.blocks.source import Array, Block, Source

type Reduction = Literal["mean", "min", "max"]

# The ufunc and the identity element of each reduction.
_REDUCERS = {"mean": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}


def downsample_source(
    source: Source, factors: ShapeZYX, reduction: Reduction = "mean", box: Box | None = None
) -> Array:
    """Reduce each cell of `factors` pixels to one value, ignoring invalid pixels.

    Args:
        source: The image.
        factors: The cell shape. The last cell along an axis may be smaller.
        reduction: How the valid pixels of a cell are combined.
        box: The region to downsample; by default the full image.

    Returns:
        A float64 array [C, Z, Y, X], which is NaN in cells that have no valid pixel.
    """
    if box is not None:
        source = crop_source(source, box)
    downsampler = _Downsampler(source, factors, reduction)
    scan_blocks(source, downsampler, label="downsampling")
    values, is_empty = downsampler.values, downsampler.valid_counts == 0
    values[is_empty] = np.nan
    if reduction == "mean":
        np.divide(values, downsampler.valid_counts, out=values, where=~is_empty)
    return values


def select_channels(source: Source, channels: list[int]) -> Source:
    """Return a lazy view of the channels of `source` with the indices `channels`, in that order."""

    def select_in_block(_: Box, block: Block) -> Block:
        data, valid = block
        return Block(data[channels], valid if valid is None or len(valid) == 1 else valid[channels])

    if channels == list(range(source.channel_count)):
        return source
    return map_blocks(select_in_block, source, channel_count=len(channels), dtype=source.dtype)


class _ReducedBlock(NamedTuple):
    """The contribution of one block to the output cells in the box `cells`."""

    cells: Box
    values: Array
    valid_counts: Array


class _Downsampler(Consumer[_ReducedBlock]):
    """Accumulates the reduction and the valid pixel count of each cell. A cell may span several blocks."""

    def __init__(self, source: Source, factors: ShapeZYX, reduction: Reduction) -> None:
        self._factors = factors
        self._ufunc, self._identity = _REDUCERS[reduction]
        shape = (source.channel_count, *count_tiles(source.spatial_shape, factors))
        self.values = np.full(shape, self._identity)
        self.valid_counts = np.zeros(shape, np.float32)

    def process_block(self, box: Box, block: Block, /, *others: Block) -> _ReducedBlock:
        first_cell = to_shape_zyx(np.floor_divide(box.start, self._factors))
        cells = Box(first_cell, count_tiles(box.stop, self._factors))
        edges = [
            np.clip(np.arange(first, last + 1) * factor, start, stop) - start
            for first, last, factor, start, stop in zip(*cells, self._factors, *box, strict=True)
        ]
        if block.valid is None:
            z, y, x = np.ix_(*map(np.diff, edges))
            return _ReducedBlock(cells, _reduce_cells(self._ufunc, block.data, edges), z * y * x)
        data = np.where(block.valid, block.data, np.float32(self._identity))
        valid_counts = _reduce_cells(np.add, block.valid, edges)
        return _ReducedBlock(cells, _reduce_cells(self._ufunc, data, edges), valid_counts)

    def merge_result(self, result: _ReducedBlock, /) -> None:
        index = result.cells.slices
        self._ufunc(self.values[index], result.values, out=self.values[index])
        self.valid_counts[index] += result.valid_counts


def _reduce_cells(ufunc: np.ufunc, data: Array, edges: list[Array]) -> Array:
    """Reduce `data[C, Z, Y, X]` between consecutive `edges`, which are given for z, y and x."""
    sum_dtype = np.float32 if data.dtype.itemsize <= 2 else np.float64
    dtype = sum_dtype if ufunc is np.add else data.dtype
    for axis, axis_edges in enumerate(edges, 1):
        if len(axis_edges) > data.shape[axis]:
            continue
        if axis == 3:
            data = ufunc.reduceat(data, axis_edges[:-1], axis, dtype)
        else:  # Across rows, `reduceat` is many times slower than one `reduce` per slab.
            slabs = np.split(data, axis_edges[1:-1], axis)
            data = np.stack([ufunc.reduce(slab, axis, dtype) for slab in slabs], axis)
    return data
