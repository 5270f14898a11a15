"""Reading the stored samples of a stack of pages: by file offset if uncompressed, else by strip or tile."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from tifffile import COMPRESSION

from brightcli.blocks import Array, RawFile
from brightcli.blocks.geometry import MAX_BLOCK_WIDTH, PANEL_ROW_COUNT
from brightcli.blocks.storage import InputFile
from brightcli.formats.drivers.tiff.cache import SegmentCache, SegmentKey
from brightcli.formats.errors import TRUNCATED_MESSAGE, UnreadableFileError
from brightcli.formats.limits import require_memory
from brightcli.formats.raster import Index, Raster, RasterWindow, cast_nodata

# Reading this many unneeded bytes costs less than one more system call.
_MAX_SKIPPED_BYTES = 4096
# The most memory that those unused parts of rows may take, over all planes.
_MAX_TOTAL_SKIPPED_BYTES = 4 << 20


class PageLocation(NamedTuple):
    """The file offsets and sizes of the segments (strips or tiles) of a page."""

    file: InputFile
    offsets: Sequence[int]
    byte_counts: Sequence[int]
    jpeg_tables: bytes | None = None


class SegmentOverlap(NamedTuple):
    """The intersection, along one axis, of a window and the segment with index `segment_index`."""

    segment_index: int
    window_slice: slice
    segment_slice: slice


def find_overlaps(window: slice, segment_length: int) -> list[SegmentOverlap]:
    """Return the overlap of `window` with each segment that it intersects along one axis."""
    overlaps = []
    for segment_index in range(window.start // segment_length, (window.stop - 1) // segment_length + 1):
        origin = segment_index * segment_length
        start, stop = max(window.start, origin), min(window.stop, origin + segment_length)
        window_slice = slice(start - window.start, stop - window.start)
        overlaps.append(SegmentOverlap(segment_index, window_slice, slice(start - origin, stop - origin)))
    return overlaps


def is_raw_array(keyframe: Any) -> bool:
    """Return whether pages like `keyframe` store their pixels exactly as a C-ordered array does."""
    return bool(keyframe.is_final and keyframe.bitspersample == 8 * keyframe.dtype.itemsize)


class PageStack(Raster):
    """The stored samples of pages that have the same structure.

    Args:
        keyframe: The `tifffile.TiffPage` that describes every page.
        pages: The pages in C order. One location may span a contiguous uncompressed stack.
        axes: The letters of the stack axes, followed by those of rows, columns and samples.
        stack_shape: The lengths of the axes across pages.
        nodata: The value of the segments that a sparse file omits.

    Raises:
        UnreadableFileError: A segment is missing, outside its file or larger than the memory limit.
    """

    def __init__(
        self,
        keyframe: Any,
        pages: Sequence[PageLocation],
        axes: str,
        stack_shape: tuple[int, ...],
        nodata: float | None = None,
    ) -> None:
        plane_count, depth, height, width, sample_count = keyframe.shaped
        if depth > 1:
            raise UnreadableFileError("TIFF with 3-D tiles is not supported; save it as a stack of pages")
        dtype = np.uint8 if keyframe.dtype == bool else keyframe.dtype
        shape = (*stack_shape, height, width, plane_count * sample_count)
        super().__init__(axes, shape, dtype, is_planar=plane_count > 1)
        self._keyframe = keyframe
        self._pages = pages
        self._page_indices = np.arange(math.prod(stack_shape)).reshape(stack_shape)
        self._page_shape = (plane_count, height, width, sample_count)
        is_nan = self.dtype.kind == "f" and nodata is not None and math.isnan(nodata)
        self._fill_value = nodata if is_nan else cast_nodata(nodata, self.dtype) or 0
        _validate_segment_offsets(pages)
        self._raw_arrays = self._open_raw_arrays()
        if not self._raw_arrays:
            self._prepare_segment_decoding()

    def _open_raw_arrays(self) -> list[RawFile]:
        """Return one array per page location, or none if the pages must be decoded."""
        page_bytes = math.prod(self._page_shape) * self.dtype.itemsize
        if not is_raw_array(self._keyframe) or not all(
            _is_contiguous(page, page_bytes) for page in self._pages
        ):
            return []
        dtype = self.dtype.newbyteorder(self._keyframe.parent.byteorder)
        shape = (*self._page_indices.shape, *self._page_shape) if len(self._pages) == 1 else self._page_shape
        return [RawFile(page.file, shape, dtype, page.offsets[0]) for page in self._pages]

    def _prepare_segment_decoding(self) -> None:
        keyframe = self._keyframe
        plane_count, height, width, sample_count = self._page_shape
        segment_height, segment_width = (
            (keyframe.tilelength, keyframe.tilewidth) if keyframe.is_tiled else (keyframe.rowsperstrip, width)
        )
        self._segment_shape = (segment_height, segment_width)
        self._grid_shape = (-(-height // segment_height), -(-width // segment_width))
        if any(len(page.offsets) < plane_count * math.prod(self._grid_shape) for page in self._pages):
            raise UnreadableFileError("the file is damaged: it lists too few strips or tiles for its shape")
        segment_bytes = segment_height * segment_width * sample_count * self.dtype.itemsize
        require_memory(segment_bytes * plane_count)
        self._decoder = keyframe.decode
        # A very wide image is scanned in adjacent panels, and each strip intersects all of them.
        revisited_bytes = 0
        if segment_width > MAX_BLOCK_WIDTH:
            revisited_bytes = PANEL_ROW_COUNT * segment_bytes * plane_count // segment_height
        self._cache = SegmentCache(self._decode_segment, segment_bytes, revisited_bytes)

    def read(self, index: Index) -> RasterWindow:
        # The axes of `stored` are (..., separate samples, Y, X, interleaved samples).
        stored = self._read_raw(index) if self._raw_arrays else self._read_segments(index)
        return RasterWindow(
            np.moveaxis(stored[..., 0], -3, -1) if self.is_planar else stored[..., 0, :, :, :]
        )

    def _read_raw(self, index: Index) -> Array:
        rows, columns = index[-2:]
        plane_count, _, width, sample_count = self._page_shape
        skipped_bytes = (width - (columns.stop - columns.start)) * sample_count * self.dtype.itemsize
        reads_full_rows = skipped_bytes < _MAX_SKIPPED_BYTES
        plane_count *= math.prod(axis.stop - axis.start for axis in index[:-2])
        max_row_count = max(_MAX_TOTAL_SKIPPED_BYTES // max(plane_count * skipped_bytes, 1), 1)
        if reads_full_rows and rows.stop - rows.start > max_row_count:
            starts = range(rows.start, rows.stop, max_row_count)
            strips = (slice(start, min(start + max_row_count, rows.stop)) for start in starts)
            return np.concatenate(
                [self._read_raw((*index[:-2], strip, columns)).copy() for strip in strips], -3
            )
        read_columns, kept_columns = (slice(None), columns) if reads_full_rows else (columns, slice(None))
        page_window = (slice(None), rows, read_columns)
        if len(self._raw_arrays) == 1:
            return self._raw_arrays[0][(*index[:-2], *page_window)][..., kept_columns, :]
        page_indices = self._page_indices[index[:-2]]
        parts = [self._raw_arrays[page][page_window][..., kept_columns, :] for page in page_indices.flat]
        stacked = parts[0] if len(parts) == 1 else np.stack(parts)
        return stacked.reshape(page_indices.shape + parts[0].shape)

    def _read_segments(self, index: Index) -> Array:
        rows, columns = index[-2:]
        page_indices = np.asarray(self._page_indices[index[:-2]])
        plane_count, _, _, sample_count = self._page_shape
        window_shape = (plane_count, rows.stop - rows.start, columns.stop - columns.start, sample_count)
        stored = np.empty((page_indices.size, *window_shape), self.dtype)
        grid_height, grid_width = self._grid_shape
        parts = list(
            product(
                enumerate(page_indices.ravel().tolist()),
                range(plane_count),
                find_overlaps(rows, self._segment_shape[0]),
                find_overlaps(columns, self._segment_shape[1]),
            )
        )
        keys = [
            (page_index, (plane * grid_height + y.segment_index) * grid_width + x.segment_index)
            for (_, page_index), plane, y, x in parts
        ]
        for part_index, segment in self._cache.iter_segments(keys):
            (position, _), plane, y, x = parts[part_index]
            stored[position, plane, y.window_slice, x.window_slice] = segment[
                y.segment_slice, x.segment_slice
            ]
        return stored.reshape(page_indices.shape + window_shape)

    def _decode_segment(self, key: SegmentKey) -> Array:
        page_index, segment_index = key
        page = self._pages[page_index]
        offset, byte_count = page.offsets[segment_index], page.byte_counts[segment_index]
        if not offset or not byte_count:  # omitted from a sparse file
            shape = (*self._segment_shape, self._page_shape[3])
            return np.broadcast_to(self.dtype.type(self._fill_value), shape)
        with page.file.acquire_handle() as handle:
            handle.seek(offset)
            encoded = handle.read(byte_count)
        if len(encoded) < byte_count:
            raise UnreadableFileError(TRUNCATED_MESSAGE)
        if self._keyframe.compression == COMPRESSION.LERC:
            return self._decode_lerc_segment(encoded)
        decoded, _, _ = self._decoder(
            encoded, segment_index, jpegtables=page.jpeg_tables, jpegheader=self._keyframe.jpegheader
        )
        segment: Array = decoded[0]
        return segment

    def _decode_lerc_segment(self, encoded: bytes) -> Array:
        """Decode a segment as libtiff does. tifffile ignores LERC's masks, which stand for NaN or alpha."""
        values, masks = imagecodecs.lerc_decode(encoded, masks=True)
        if masks is not None and masks.ndim == 3:  # each sample has its own plane and mask
            values, masks = np.moveaxis(values, 0, -1), np.moveaxis(masks, 0, -1)
        width, sample_count = self._segment_shape[1], self._page_shape[3]
        segment: Array = values.reshape(len(values), width, -1)
        valid = np.ones((*segment.shape[:2], 1), bool) if masks is None else np.atleast_3d(masks)
        if segment.shape[-1] == sample_count - 1:
            alpha: Array = valid * np.uint8(255)
            return np.concatenate([segment, alpha], axis=-1)
        if masks is None:
            return segment
        return np.where(
            valid, segment, self.dtype.type(np.nan if self.dtype.kind == "f" else self._fill_value)
        )


def _is_contiguous(page: PageLocation, page_bytes: int) -> bool:
    """Return whether the segments of `page` are adjacent in the file and contain `page_bytes`."""
    end_offsets = np.add(page.offsets, page.byte_counts)
    # Padding is harmless only after a single strip.
    is_single_strip = len(end_offsets) == 1
    is_complete = (
        page.byte_counts[0] >= page_bytes if is_single_strip else sum(page.byte_counts) == page_bytes
    )
    return bool(page.offsets[0] and is_complete and np.array_equal(end_offsets[:-1], page.offsets[1:]))


def _validate_segment_offsets(pages: Sequence[PageLocation]) -> None:
    for page in pages:
        if max(map(int.__add__, page.offsets, page.byte_counts, strict=False)) > page.file.size:
            raise UnreadableFileError(TRUNCATED_MESSAGE)
