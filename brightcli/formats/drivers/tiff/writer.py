"""Writing a TIFF: directly at each block's file offset if uncompressed, else through a `SegmentSpool`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tifffile

from brightcli.blocks import Block, Box, Grid, RawFile, intersect_valid_masks
from brightcli.formats.axes import AxisLayout
from brightcli.formats.drivers.tiff.dialect import MAX_CLASSIC_TIFF_BYTES, plan_tiff
from brightcli.formats.drivers.tiff.segments import SegmentSpool
from brightcli.formats.format_writer import FormatWriter, WriteRequest

# Readers load a full strip at a time, so uncompressed strips are kept small.
_STRIP_BYTES = 1 << 18
_BIGTIFF_SUFFIXES = (".btf", ".tf8")


class Writer(FormatWriter):
    """Writes a TIFF. A 2-D integer image may mark invalid pixels with alpha or with GDAL's mask page."""

    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request)
        spec = self.spec
        is_integer_image = spec.kind == "image" and spec.dtype.kind != "f"
        self._has_alpha = is_integer_image and spec.is_2d and spec.like.validity_source == "alpha"
        self._uses_mask = is_integer_image and spec.is_2d and request.nodata is None and not self._has_alpha
        self._use_predictor = is_integer_image and spec.dtype.itemsize <= 4
        self._plan = plan_tiff(request, self._has_alpha)
        self._layout = self._plan.layout
        self._mask_layout = AxisLayout("YX-", (*spec.like.spatial_shape[1:], 1))
        self._has_started = False
        self._mask: SegmentSpool | None = None
        self._pixels: RawFile | SegmentSpool
        if not request.compress:
            self._pixels = self._allocate_raw_file()

    def _allocate_raw_file(self) -> RawFile:
        """Write the file without pixel values, and return its pixel array."""
        spec, request = self.spec, self.request
        row_bytes = self._layout.shape[-2] * self._layout.shape[-1] * spec.dtype.itemsize
        channel_bytes = spec.byte_count // spec.channel_count
        byte_count = spec.byte_count + channel_bytes * (self._has_alpha + self._uses_mask / 8)
        rows_per_strip = max(1, _STRIP_BYTES // row_bytes)
        offset, _ = self._write_pages(byte_count, None, returnoffset=True, rowsperstrip=rows_per_strip)
        file = request.resources.enter_context(request.path.open("r+b", buffering=0))
        return RawFile(file, self._layout.shape, spec.dtype, offset)

    def start_frame(self, grid: Grid) -> None:
        if self._has_started:  # the first frame's grid defines the segments
            return
        self._has_started = True
        if self.request.compress:
            file = self.request.open_temporary_file()
            self._pixels = SegmentSpool(file, self._layout.shape, self.spec.dtype, grid, self._use_predictor)
        if self._uses_mask:
            file = self.request.open_temporary_file()
            self._mask = SegmentSpool(file, self._mask_layout.shape, np.dtype(bool), grid)

    def write_block(self, frame_index: int, box: Box, block: Block) -> None:
        data = block.data
        if self._has_alpha:
            data = np.concatenate([data, self.compute_alpha(frame_index, box, block, data.dtype)])
        elif self._mask is None:
            self.reject_unmarked_pixels(block)
        elif (valid := intersect_valid_masks(block)) is not None:
            mask_index = self._mask_layout.get_index(0, box)
            self._mask[mask_index] = self._mask_layout.to_stored_order(valid, mask_index)
        index = self._layout.get_index(frame_index, box)
        self._pixels[index] = self._layout.to_stored_order(data, index)

    def finalize(self) -> None:
        pixels, mask = self._pixels, self._mask
        if isinstance(pixels, SegmentSpool):
            byte_count = pixels.byte_count + (mask.byte_count if mask else 0)
            self._write_pages(byte_count, iter(pixels), **pixels.write_options)
        if mask and mask.byte_count:
            with tifffile.TiffWriter(self.request.path, append="force") as tiff:
                tiff.write(
                    iter(mask),
                    shape=self._mask_layout.shape[:2],
                    dtype=bool,
                    photometric="mask",
                    subfiletype=tifffile.FILETYPE.MASK,
                    metadata=None,
                    **mask.write_options,
                )

    def _write_pages(self, byte_count: float, segments: Iterator[bytes] | None, **options: Any) -> Any:
        is_bigtiff = byte_count > MAX_CLASSIC_TIFF_BYTES or self.spec.suffix.endswith(_BIGTIFF_SUFFIXES)
        with tifffile.TiffWriter(self.request.path, bigtiff=is_bigtiff, **self._plan.file_options) as tiff:
            return tiff.write(segments, **self._plan.page_options, **options)
