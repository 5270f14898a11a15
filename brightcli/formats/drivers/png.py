"""PNG at up to 16 bits per sample, including p-value maps quantized to 16 bits."""

import os
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np

from brightcli.blocks import Array, Block, Box
from brightcli.errors import BrightcliError
from brightcli.formats.base import ReadRequest
from brightcli.formats.drivers.deflate import compress_array
from brightcli.formats.errors import TRUNCATED_MESSAGE, UnreadableFileError
from brightcli.formats.format_writer import FormatWriter, WriteRequest
from brightcli.formats.metadata import FormatHeader, Metadata, parse_provenance, serialize_provenance
from brightcli.formats.raster import (
    ORIENTATION_TAG,
    Index,
    Raster,
    RasterWindow,
    apply_orientation,
    create_in_memory_raster,
    is_gray,
)
from brightcli.structures import internal_dataclass

_MAX_LEVEL = 65535
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MAX_CHUNK_BYTES = 1 << 20
_FILTER_NONE, _FILTER_UP = 0, 2
_COLOR_FLAG, _ALPHA_FLAG = 2, 4
_PALETTE_COLOR_TYPE = 3
_PROVENANCE_KEYWORD = b"brightcli map\0"
_COLOR_SPACE_CHUNK_TYPES = (b"cICP", b"iCCP", b"sRGB", b"gAMA", b"cHRM")


@internal_dataclass
class PngHeader(FormatHeader):
    """The chunks that a PNG output keeps, by chunk type."""

    color_space_chunks: dict[bytes, bytes]
    resolution_chunks: dict[bytes, bytes]


def open_raster(request: ReadRequest) -> tuple[Raster, Metadata]:
    """Open a PNG or APNG file. The levels of a 16-bit p-value map are converted to p-values."""
    chunks = _read_chunks(request.path)
    width, height, bit_depth, color_type = struct.unpack(">IIBB", chunks[b"IHDR"][:10])
    has_palette, has_color_flag = color_type == _PALETTE_COLOR_TYPE, bool(color_type & _COLOR_FLAG)
    is_animated = b"acTL" in chunks and (int.from_bytes(chunks[b"acTL"][:4]) > 1 or b"fdAT" in chunks)
    if is_animated or (has_palette and request.as_overlay):
        return _open_with_pillow(request, bit_depth)
    has_gray_palette = has_palette and is_gray(np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3))
    has_alpha = bool(color_type & _ALPHA_FLAG) or b"tRNS" in chunks
    color_space_chunks = {key: chunks[key] for key in _COLOR_SPACE_CHUNK_TYPES if key in chunks}
    if has_gray_palette:  # its RGB profile would be invalid in a grayscale output
        color_space_chunks.pop(b"iCCP", None)
    resolution_chunks = {b"pHYs": chunks[b"pHYs"]} if b"pHYs" in chunks else {}
    metadata = Metadata(header=PngHeader(color_space_chunks, resolution_chunks))
    if _PROVENANCE_KEYWORD in chunks:
        metadata.provenance = parse_provenance(chunks[_PROVENANCE_KEYWORD])

    def decode_pixels() -> Array:
        pixels: Array = imagecodecs.png_decode(request.path.read_bytes()).reshape(height, width, -1)
        if has_alpha and pixels.shape[-1] % 2:  # the decoder omits alpha if tRNS makes nothing transparent
            alpha = np.full((height, width), np.iinfo(pixels.dtype).max, pixels.dtype)
            pixels = np.dstack([pixels, alpha])
        if request.as_overlay and bit_depth < 8:  # the decoder scales the levels to 8 bits
            pixels = pixels >> (8 - bit_depth)
        return pixels[..., ::3] if has_gray_palette else pixels

    shape = (height, width, (3 if has_color_flag and not has_gray_palette else 1) + has_alpha)
    dtype = np.uint16 if bit_depth == 16 else np.uint8
    raster = create_in_memory_raster("YXS", shape, dtype, decode_pixels, has_alpha)
    raster = apply_orientation(raster, _parse_orientation(chunks.get(b"eXIf")))
    if bit_depth == 16 and (metadata.provenance or (request.as_map and _has_p_value_histogram(raster))):
        raster = _PValueRaster(raster)
        metadata.map_resolution = 1 / _MAX_LEVEL
    return raster, metadata


def _open_with_pillow(request: ReadRequest, bit_depth: int) -> tuple[Raster, Metadata]:
    if bit_depth == 16:
        raise UnreadableFileError("animated 16-bit PNG is not supported; save the frames as a TIFF stack")
    from brightcli.formats.drivers.pillow import PillowFile

    pillow_file = PillowFile(request.path, "PNG", keeps_indices=request.as_overlay)
    return pillow_file.create_raster(), pillow_file.metadata


def _read_chunks(path: Path) -> dict[bytes, bytes]:
    """Return the chunks by type, and the provenance chunk by its keyword. Pixel data is left empty."""
    chunks: dict[bytes, bytes] = {}
    with path.open("rb") as file:
        file.seek(len(_SIGNATURE))
        while len(chunk_header := file.read(8)) == 8:
            length, key = struct.unpack(">I4s", chunk_header)
            if key in (b"IDAT", b"fdAT"):
                chunks[key] = b""
                file.seek(length + 4, os.SEEK_CUR)
                continue
            content = file.read(length + 4)  # including the CRC
            if key == b"IEND" and len(content) == 4:
                return chunks
            if key == b"tEXt" and content.startswith(_PROVENANCE_KEYWORD):
                key, content = _PROVENANCE_KEYWORD, content.removeprefix(_PROVENANCE_KEYWORD)
            chunks[key] = content[:-4]
    raise UnreadableFileError(TRUNCATED_MESSAGE)


def _parse_orientation(exif_chunk: bytes | None) -> object:
    if not exif_chunk:
        return None
    from PIL.Image import Exif

    exif = Exif()
    exif.load(exif_chunk)
    return exif.get(ORIENTATION_TAG)


def _has_p_value_histogram(raster: Raster) -> bool:
    """Return whether `raster` is gray, and the upper half of its histogram is uniform.

    That holds for p-values whatever changed, and not for a photograph.
    """
    if raster.shape[-1] > 1:
        return False
    levels = raster.read(tuple(slice(0, length) for length in raster.shape[:-1])).data.ravel()
    subsample = levels[:: 1 + (levels.size >> 20)]
    bin_counts: list[int] = np.bincount(subsample >> 13, minlength=8).tolist()
    upper_counts = bin_counts[4:]
    return min(upper_counts) >= max(0.6 * max(upper_counts), 0.02 * sum(bin_counts))


class _PValueRaster(Raster):
    def __init__(self, levels: Raster) -> None:
        super().__init__(levels.axes, levels.shape, np.float32)
        self._levels = levels

    def read(self, index: Index) -> RasterWindow:
        levels, alpha = self._levels.read(index)
        return RasterWindow(np.maximum(levels, 1) / np.float32(_MAX_LEVEL), alpha)


class Writer(FormatWriter):
    """Writes a gray or RGB PNG. Maps and labels have 16 bits, and invalid pixels are transparent."""

    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request)
        spec = self.spec
        self._dtype = np.dtype(np.uint16) if spec.kind in ("map", "labels") else spec.dtype
        self._pixels = np.empty((*spec.like.spatial_shape, spec.channel_count), self._dtype)
        self._keeps_alpha = spec.kind == "image" and spec.like.validity_source == "alpha"
        self._alpha_blocks: list[tuple[Box, Array]] = []
        self._has_invalid_pixels = False

    def write_block(self, frame_index: int, box: Box, block: Block) -> None:
        data, kind = block.data, self.spec.kind
        if block.valid is not None:
            self._has_invalid_pixels = True
        if kind == "map":
            levels = np.rint(data * np.float32(_MAX_LEVEL))
            data = Block(levels.clip(1, _MAX_LEVEL), block.valid).fill_invalid(0)
        elif kind == "labels" and data.max() > _MAX_LEVEL:
            raise BrightcliError(
                f"PNG cannot label more than {_MAX_LEVEL:,} regions; use .tif", self.spec.name
            )
        elif self._keeps_alpha or (block.valid is not None and self.request.nodata is None):
            self._alpha_blocks.append((box, self.compute_alpha(frame_index, box, block, self._dtype)))
        for channel, values in enumerate(data):
            self._pixels[..., channel][box.slices[1:]] = values

    def finalize(self) -> None:
        pixels = self._append_alpha() if self._alpha_blocks else self._pixels[0]
        chunks = [
            (b"IHDR", _build_image_header(pixels)),
            *self._build_ancillary_chunks().items(),
            *((b"IDAT", part) for part in _compress_scanlines(pixels, self.spec.kind == "image")),
            (b"IEND", b""),
        ]
        with self.request.path.open("wb") as file:
            file.write(_SIGNATURE)
            for chunk_type, content in chunks:
                checksum = zlib.crc32(content, zlib.crc32(chunk_type))
                file.writelines((len(content).to_bytes(4), chunk_type, content, checksum.to_bytes(4)))

    def _append_alpha(self) -> Array:
        """Return the pixels with shape (Y, X, channels + 1)."""
        alpha = np.full((1, *self.spec.like.spatial_shape), np.iinfo(self._dtype).max, self._dtype)
        for box, block_alpha in self._alpha_blocks:
            alpha[box.slices] = block_alpha
        return np.dstack([self._pixels[0], alpha[0, 0]])

    def _build_ancillary_chunks(self) -> dict[bytes, bytes]:
        spec = self.spec
        chunks: dict[bytes, bytes] = {}
        if units_header := self.request.units.get_header(PngHeader):
            chunks |= units_header.color_space_chunks
        if header := spec.like.metadata.get_header(PngHeader):
            chunks |= header.resolution_chunks
        if self._has_invalid_pixels and not self._alpha_blocks:
            transparent_level = 0 if spec.kind == "map" else int(self.request.nodata or 0)
            chunks[b"tRNS"] = transparent_level.to_bytes(2) * spec.channel_count
        if self.request.provenance:
            chunks[b"tEXt"] = _PROVENANCE_KEYWORD + serialize_provenance(self.request.provenance).encode()
        return chunks


def _build_image_header(pixels: Array) -> bytes:
    height, width, sample_count = pixels.shape
    color_type = _COLOR_FLAG * (sample_count > 2) + _ALPHA_FLAG * (sample_count % 2 == 0)
    return struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, color_type)


def _compress_scanlines(pixels: Array, use_up_filter: bool) -> list[bytes | memoryview]:
    """Return the contents of the IDAT chunks.

    One fixed filter and fast compression are several times faster than libpng, for a slightly larger file.
    """
    big_endian = pixels.astype(pixels.dtype.newbyteorder(">"), copy=False)
    rows = big_endian.reshape(len(pixels), -1).view(np.uint8)
    scanlines = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    scanlines[:, 0] = _FILTER_UP if use_up_filter else _FILTER_NONE
    scanlines[:, 1:] = rows
    if use_up_filter:
        scanlines[1:, 1:] -= rows[:-1]
    stream = memoryview(compress_array(scanlines))
    return [stream[start : start + _MAX_CHUNK_BYTES] for start in range(0, len(stream), _MAX_CHUNK_BYTES)]
