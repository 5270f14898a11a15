"""Compression of strips or tiles on the threads that compute their pixels."""

import math
import threading
from collections.abc import Iterator
from itertools import product
from typing import IO, Any

import imagecodecs
import numpy as np

from brightcli.blocks import Array, Grid
from brightcli.blocks.geometry import BLOCK_ALIGNMENT
from brightcli.formats.drivers.deflate import compress_array
from brightcli.formats.drivers.tiff.pages import find_overlaps
from brightcli.formats.raster import Index

# The index of a page along each stack axis, followed by the row and column of a segment in that page.
type SegmentPosition = tuple[int, ...]


class SegmentSpool:
    """An array of shape (..., Y, X, S) that is assigned in parts and stored compressed in `file`.

    The segments have the shape of the blocks of `grid`, so each block is compressed when it is assigned.
    Iteration yields the compressed segments in TIFF order. Booleans are packed into bits, and their
    unassigned segments are True. `use_predictor` enables horizontal differencing.

    Attributes:
        byte_count: The total size of the compressed segments.
    """

    def __init__(
        self,
        file: IO[bytes],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        grid: Grid,
        use_predictor: bool = False,
    ) -> None:
        self._file = file
        self._shape = shape
        self._dtype = dtype
        self._use_predictor = use_predictor
        height, width = grid.step[1:]
        self._is_tiled = width < shape[-2]
        if self._is_tiled:
            height = -(-height // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT
        self._segment_shape = (height, width)
        # The file offset and byte count of each complete segment.
        self._byte_ranges: dict[SegmentPosition, tuple[int, int]] = {}
        # The buffer and assigned value count of each incomplete segment.
        self._partial_segments: dict[SegmentPosition, tuple[Array, int]] = {}
        self._zero_segments_by_shape: dict[tuple[int, ...], bytes] = {}
        self._lock = threading.Lock()
        self.byte_count = 0

    @property
    def write_options(self) -> dict[str, Any]:
        """The arguments with which `tifffile.TiffWriter.write` stores the segments unchanged."""
        shape = self._segment_shape
        segmentation = {"tile": shape} if self._is_tiled else {"rowsperstrip": shape[0]}
        return {"compression": "zlib", "predictor": self._use_predictor, **segmentation}

    def __setitem__(self, index: Index, data: Array) -> None:
        *stack_slices, rows, columns, _ = index
        height, width = self._segment_shape
        for offsets in np.ndindex(data.shape[:-3]):
            page = [axis.start + offset for axis, offset in zip(stack_slices, offsets, strict=True)]
            for y, x in product(find_overlaps(rows, height), find_overlaps(columns, width)):
                part = data[offsets][y.window_slice, x.window_slice]
                position = (*page, y.segment_index, x.segment_index)
                self._add_part(position, part, (y.segment_slice, x.segment_slice))

    def __iter__(self) -> Iterator[bytes]:
        lengths = zip(self._shape[-3:-1], self._segment_shape, strict=True)
        grid_shape = (-(-length // segment_length) for length, segment_length in lengths)
        for position in np.ndindex(*self._shape[:-3], *grid_shape):
            if position not in self._byte_ranges and self._dtype.kind == "b":
                yield self._compress_segment(np.ones(self._get_cropped_shape(position), bool))
            else:
                offset, byte_count = self._byte_ranges[position]
                self._file.seek(offset)
                yield self._file.read(byte_count)

    def _get_cropped_shape(self, position: SegmentPosition) -> tuple[int, ...]:
        """Return the shape (Y, X, S) of the part of a segment that is inside the image."""
        axes = zip(self._shape[-3:-1], self._segment_shape, position[-2:], strict=True)
        return (*(min(step, length - index * step) for length, step, index in axes), self._shape[-1])

    def _add_part(self, position: SegmentPosition, part: Array, segment_window: Index) -> None:
        shape = self._get_cropped_shape(position)
        segment = part
        if part.shape != shape:  # a later frame may have a different grid than the first
            with self._lock:
                if position in self._partial_segments:
                    segment, assigned_count = self._partial_segments.pop(position)
                else:
                    segment, assigned_count = np.empty(shape, self._dtype), 0
                segment[segment_window] = part
                assigned_count += part.size
                if assigned_count < math.prod(shape):
                    self._partial_segments[position] = segment, assigned_count
                    return
        compressed = self._compress_segment(segment)
        with self._lock:
            self._byte_ranges[position] = self.byte_count, len(compressed)
            remaining = memoryview(compressed)
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
            self.byte_count += len(compressed)

    def _compress_segment(self, segment: Array) -> bytes:
        height, width = self._segment_shape
        if self._is_tiled and segment.shape[:2] != (height, width):
            padding = ((0, height - segment.shape[0]), (0, width - segment.shape[1]), (0, 0))
            segment = np.pad(segment, padding)
        segment = np.packbits(segment, axis=1) if self._dtype.kind == "b" else np.ascontiguousarray(segment)
        # Most segments of a mask are zero, and this test is much faster than compression.
        is_zero = not segment.view(np.uint8).max()
        if is_zero and segment.shape in self._zero_segments_by_shape:
            return self._zero_segments_by_shape[segment.shape]
        if self._use_predictor:
            segment = imagecodecs.delta_encode(segment, axis=1)
        compressed = compress_array(segment)
        if is_zero:
            self._zero_segments_by_shape[segment.shape] = compressed
        return compressed
