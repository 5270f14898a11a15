"""Boxes of pixels, and the partition of an image into blocks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

type ShapeZYX = tuple[int, int, int]

# Small enough that a kernel's temporaries stay in cache, large enough that threads seldom wait for the GIL.
BLOCK_VALUE_COUNT = 1 << 18
CHUNK_VALUE_COUNT = BLOCK_VALUE_COUNT * 3 // 2
# Blocks grow toward this size when the halo would otherwise dominate the computation.
MAX_BLOCK_VALUE_COUNT = 1 << 20
MAX_BLOCK_WIDTH = 8192
# The minimum side of a block or chunk, as a multiple of the halo along that axis.
MIN_SIDE_TO_HALO_RATIO = 4
# A very wide image is scanned in panels of this height, so that a reader's tile cache need not span it.
PANEL_ROW_COUNT = 1024
# TIFF tiles have sides that are multiples of 16, and a writer stores each block as one tile.
BLOCK_ALIGNMENT = 16


def to_shape_zyx(values: Iterable[int]) -> ShapeZYX:
    """Return exactly three `values`, which may be NumPy integers, as a tuple of Python integers."""
    z, y, x = values
    return int(z), int(y), int(x)


def count_tiles(shape: ShapeZYX, tile_shape: ShapeZYX) -> ShapeZYX:
    """Return the number of tiles of `tile_shape` that cover `shape`, along each axis."""
    return to_shape_zyx(-(-size // side) for size, side in zip(shape, tile_shape, strict=True))


class Box(NamedTuple):
    """The pixels from `start` (inclusive) to `stop` (exclusive), both as (z, y, x)."""

    start: ShapeZYX
    stop: ShapeZYX

    @classmethod
    def from_shape(cls, spatial_shape: ShapeZYX) -> Self:
        """Return the box that covers an image of `spatial_shape`."""
        return cls((0, 0, 0), spatial_shape)

    @property
    def shape(self) -> ShapeZYX:
        """The length along z, y and x."""
        return self.stop[0] - self.start[0], self.stop[1] - self.start[1], self.stop[2] - self.start[2]

    @property
    def size(self) -> int:
        """The pixel count."""
        z, y, x = self.shape
        return z * y * x

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index of this box in a [C, Z, Y, X] array of the full image."""
        return (slice(None), *map(slice, self.start, self.stop, strict=True))

    def get_relative_slices(self, outer: Box) -> tuple[slice, ...]:
        """Return the index of this box in a [C, Z, Y, X] array that covers `outer`."""
        (z0, y0, x0), (z1, y1, x1), (z, y, x) = *self, outer.start
        return slice(None), slice(z0 - z, z1 - z), slice(y0 - y, y1 - y), slice(x0 - x, x1 - x)

    def expand_by_halo(self, halo: ShapeZYX, spatial_shape: ShapeZYX) -> Box:
        """Return this box expanded by `halo` on both sides and clipped to an image of `spatial_shape`."""
        (z0, y0, x0), (z1, y1, x1), (dz, dy, dx) = *self, halo
        z, y, x = spatial_shape
        return Box(
            (max(z0 - dz, 0), max(y0 - dy, 0), max(x0 - dx, 0)),
            (min(z1 + dz, z), min(y1 + dy, y), min(x1 + dx, x)),
        )

    def intersect(self, other: Box) -> Box:
        """Return the pixels in both boxes. If there are none, a side of its `shape` is not positive."""
        (z0, y0, x0), (z1, y1, x1), (a0, b0, c0), (a1, b1, c1) = *self, *other
        return Box((max(z0, a0), max(y0, b0), max(x0, c0)), (min(z1, a1), min(y1, b1), min(x1, c1)))

    def replace_span(self, axis: int, start: int, stop: int) -> Box:
        """Return this box with the indices from `start` to `stop` along `axis`."""
        starts, stops = list(self.start), list(self.stop)
        starts[axis], stops[axis] = start, stop
        return Box(to_shape_zyx(starts), to_shape_zyx(stops))

    def split(self, step: ShapeZYX) -> Iterator[Box]:
        """Yield boxes of at most the shape `step` that tile this box, in row-major order."""
        spans = [
            [(offset, min(offset + stride, stop)) for offset in range(start, stop, stride)]
            for start, stop, stride in zip(self.start, self.stop, step, strict=True)
        ]
        for z, y, x in product(*spans):
            yield Box((z[0], y[0], x[0]), (z[1], y[1], x[1]))


@dataclass(frozen=True)
class Grid:
    """A partition of an image into blocks. Iteration yields their boxes in scan order.

    The partition depends on shapes and halos only, never on the thread count or on a file's tiling,
    so floating-point sums are always accumulated in the same order.

    Attributes:
        spatial_shape: The shape of the image.
        step: The shape of a block. In y and x it is the image's size or a multiple of `BLOCK_ALIGNMENT`.
    """

    spatial_shape: ShapeZYX
    step: ShapeZYX

    @classmethod
    def plan(cls, spatial_shape: ShapeZYX, channel_count: int = 1, halo: ShapeZYX = (0, 0, 0)) -> Self:
        """Return the grid for a scan that holds `channel_count` values per pixel and reads `halo` around."""
        plane_count, row_count, column_count = spatial_shape
        target_pixel_count = BLOCK_VALUE_COUNT // channel_count
        min_plane_count = min(plane_count, max(1, MIN_SIDE_TO_HALO_RATIO * halo[0]))
        side = 256 if min_plane_count < 16 else 128  # A block with many planes must be smaller in y and x.
        min_row_count = min(row_count, _round_down_side(min(16 * halo[1], side)))
        max_column_count = MAX_BLOCK_VALUE_COUNT // (channel_count * min_plane_count * min_row_count)
        x = min(column_count, MAX_BLOCK_WIDTH, _round_down_side(max(max_column_count, side)))
        y = min(row_count, max(min_row_count, _round_down_side(target_pixel_count // (min_plane_count * x))))
        z = min(plane_count, max(min_plane_count, target_pixel_count // (y * x)))
        return cls(spatial_shape, (z, y, x))

    def __iter__(self) -> Iterator[Box]:
        z, y, x = self.step
        for panel in Box.from_shape(self.spatial_shape).split((z, max(y, PANEL_ROW_COUNT), x)):
            yield from panel.split(self.step)


def compute_chunk_shape(
    block_shape: ShapeZYX, channel_count: int, halo: ShapeZYX, max_value_count: int = CHUNK_VALUE_COUNT
) -> ShapeZYX:
    """Return the shape of chunks, by default cache-sized, that tile a block with the least halo."""
    shape = list(block_shape)
    # NumPy's inner loops are fastest on long rows, so a split along x is penalized like a halo.
    margins = (halo[0], halo[1], max(halo[2], BLOCK_ALIGNMENT))
    while math.prod(shape) * channel_count > max_value_count:
        axis = max(range(3), key=lambda axis: (shape[axis] - 1) / (margins[axis] + 0.01))
        if shape[axis] < 2 * MIN_SIDE_TO_HALO_RATIO * margins[axis] or shape[axis] == 1:
            break
        shape[axis] = -(-shape[axis] // 2)
    return to_shape_zyx(shape)


def _round_down_side(length: int) -> int:
    """Return the largest power of two that does not exceed `length`, but at least `BLOCK_ALIGNMENT`."""
    return 1 << (max(length, BLOCK_ALIGNMENT).bit_length() - 1)
