"""Storage for the few pixels of a large map that are not 1."""

from bisect import bisect_left

import numpy as np

from brightcli.blocks import Array, Block, Box, Mask, ShapeZYX, Source
from brightcli.blocks.storage import RecordSpool

# A stored pixel: its flat index in its tile, its p-value and its signed change.
PIXEL_DTYPE = np.dtype([("index", "i4"), ("p", "f4"), ("change", "f4")])


class SparseMap(Source):
    """A map that is 1 except at the pixels that were added. All pixels are valid."""

    def __init__(self, spatial_shape: ShapeZYX, name: str) -> None:
        super().__init__((1, *spatial_shape), np.float32, name)
        self._tiles: list[tuple[Box, int, int]] = []
        self._spool = RecordSpool(PIXEL_DTYPE)

    def add_pixels(self, tile: Box, pixels: Array) -> None:
        """Store the `pixels` of `tile`, in `PIXEL_DTYPE` and in raster order. Not allowed after `read`."""
        if len(pixels):
            self._tiles.append((tile, self._spool.append_records(pixels), pixels.nbytes))

    def read(self, box: Box) -> Block:
        return Block(self._read_field(box, "p", 1)[None])

    def read_change(self, box: Box, flagged: Mask) -> Array:
        """Return the signed change of the `flagged` pixels of `box`."""
        return np.asarray(self._read_field(box, "change", 0)[flagged])

    def _read_field(self, box: Box, name: str, fill_value: float) -> Array:
        values = np.full(box.shape, fill_value, self.dtype)
        for tile, offset, byte_count in self._tiles:
            has_common_rows = tile.start[1] < box.stop[1] and box.start[1] < tile.stop[1]
            if not has_common_rows or min((part := box.intersect(tile)).shape) < 1:
                continue
            pixels = self._spool.read_records(offset, byte_count)
            # The rows of the tile from the first to the last one that `part` touches.
            z, y, x = part.get_relative_slices(tile)[1:]
            _, row_count, column_count = tile.shape
            first, stop = (
                (z.start * row_count + y.start) * column_count,
                ((z.stop - 1) * row_count + y.stop) * column_count,
            )
            pixels = pixels[bisect_left(pixels["index"], first) : bisect_left(pixels["index"], stop)]
            rows = np.full(stop - first, fill_value, self.dtype)
            rows[pixels["index"] - first] = pixels[name]
            strides = [self.dtype.itemsize * step for step in (row_count * column_count, column_count, 1)]
            planes = np.ndarray((*part.shape[:2], column_count), self.dtype, rows, strides=strides)
            values[part.get_relative_slices(box)[1:]] = planes[..., x]
        return values
