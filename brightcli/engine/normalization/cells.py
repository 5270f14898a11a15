"""A pair of images reduced to the means of rectangular cells of usable pixels."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from brightcli.blocks import Array, Block, BlockCollector, Box, ShapeZYX, Source, map_in_order
from brightcli.blocks.geometry import MAX_BLOCK_VALUE_COUNT, count_tiles, to_shape_zyx
from brightcli.engine.normalization.pair_statistics import PairLimits
from brightcli.engine.normalization.selection import PairedPixels, PairSelector


class CellMeans(Source):
    """A lazy float64 image with one pixel for each cell, and three channels for each channel of the pair.

    The three are the weighted mean of the image, that of the reference, and the mean weight, in which
    unusable and clipped pixels count as 0. A cell with no usable pixel has 0 in all three.

    Args:
        selector: The images and the pixel selection.
        limits: The clipping limits of each channel.
        cell_shape: The largest shape of a cell. Cells divide each axis evenly, to within one pixel.
    """

    def __init__(self, selector: PairSelector, limits: Sequence[PairLimits], cell_shape: ShapeZYX) -> None:
        image = selector.image
        grid_shape = count_tiles(image.spatial_shape, cell_shape)
        super().__init__((3 * image.channel_count, *grid_shape), np.float64, image.name)
        self._selector, self._limits = selector, limits
        self._edges = [
            (np.arange(count + 1) * length + count // 2) // count
            for count, length in zip(grid_shape, image.spatial_shape, strict=True)
        ]
        self._max_cell_count = max(1, MAX_BLOCK_VALUE_COUNT // (image.channel_count * math.prod(cell_shape)))

    def read(self, box: Box) -> Block:
        column_count = min(box.shape[2], self._max_cell_count)
        tiles = list(box.split((1, max(1, self._max_cell_count // column_count), column_count)))
        collector = BlockCollector(self.channel_count, box, self.dtype)
        for tile, means in zip(tiles, map_in_order(self._reduce_tile, tiles), strict=True):
            collector.process_block(tile, Block(means))
        return collector.block

    def _reduce_tile(self, tile: Box) -> Array:
        edges = [axis[start : stop + 1] for axis, start, stop in zip(self._edges, *tile, strict=True)]
        box = Box(to_shape_zyx(int(axis[0]) for axis in edges), to_shape_zyx(int(axis[-1]) for axis in edges))
        channels = self._selector.iter_channels(*(source.read(box) for source in self._selector.sources))
        relative_edges = [axis - int(axis[0]) for axis in edges]
        means = []
        for pixels, limits in zip(channels, self._limits, strict=True):
            means += _reduce_channel(pixels.mask_clipped(*limits), box.shape, relative_edges)
        return np.stack(means)


def _reduce_channel(pixels: PairedPixels, shape: ShapeZYX, edges: Sequence[Array]) -> list[Array]:
    """Reduce flattened pixels of `shape`, which is one cell deep, to three arrays [1, Y, X]."""

    def sum_cells(values: Array) -> Array:
        volume = values.reshape(shape)
        is_narrow = values.dtype.kind != "f" and values.itemsize <= 2 and shape[0] == 1
        dtype = np.float32 if is_narrow else np.float64
        rows: list[Array] = [
            volume[:, start:stop].sum(axis=(0, 1), dtype=dtype) for start, stop in pairwise(edges[1])
        ]
        sums: Array = np.add.reduceat(np.array(rows), edges[2][:-1], axis=1, dtype=np.float64)
        return sums[None]

    x, y, weights, usable, _ = pixels
    sizes = shape[0] * np.outer(np.diff(edges[1]), np.diff(edges[2]))[None]
    if usable is not None:
        x, y = np.where(usable, x, 0), np.where(usable, y, 0)
        weights = None if weights is None else np.where(usable, weights, 0)
    if weights is not None:
        x, y, totals = x * weights, y * weights, sum_cells(weights)
    else:
        totals = sizes if usable is None else sum_cells(usable)
    divisors = np.where(totals > 0, totals, 1)
    return [sum_cells(x) / divisors, sum_cells(y) / divisors, totals / sizes]
