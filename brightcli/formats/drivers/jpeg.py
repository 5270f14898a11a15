"""JPEG, decoded and encoded in memory."""

import re

import imagecodecs
import numpy as np
import PIL.Image

from brightcli.blocks import Array, Block, Box
from brightcli.formats.base import ReadRequest
from brightcli.formats.drivers.pillow import PillowFile, PillowHeader
from brightcli.formats.errors import TRUNCATED_MESSAGE, UnreadableFileError
from brightcli.formats.format_writer import FormatWriter, WriteRequest
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import Raster

_QUALITY = 95
_END_OF_IMAGE_MARKER = b"\xff\xd9"
# Matches the end-of-image marker, and the markers that are followed by a length.
_MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
# Arbitrary entropy-coded data, before and after each restart marker that a decoder might expect next.
_PROBE_DATA = bytes(range(64, 192))
_PROBE = _PROBE_DATA + b"".join(bytes([0xFF, code]) + _PROBE_DATA for code in range(0xD0, 0xD8))


def open_raster(request: ReadRequest) -> tuple[Raster, Metadata]:
    """Open the first image of a JPEG file. Any others are previews or depth maps."""
    pillow_file = PillowFile(request.path, "JPEG", first_frame_only=True)

    def decode_pixels() -> Array:
        pixels = _decode_complete_image(request.path.read_bytes())
        return pillow_file.decode_frames() if pillow_file.stored_mode == "CMYK" else pixels

    return pillow_file.create_raster(decode_pixels), pillow_file.metadata


def _decode_complete_image(content: bytes) -> Array:
    """Return the pixels, or raise `UnreadableFileError` if the last scan ends early.

    libjpeg pads such a scan, and neither imagecodecs nor Pillow reports its warning. A decoder consumes data
    that is appended to the scan only if it is incomplete, so the image is decoded with and without a probe.
    """
    offset = 0
    while (marker := _MARKER_PATTERN.search(content, offset)) and marker[0] != _END_OF_IMAGE_MARKER:
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
    if not marker:
        raise UnreadableFileError(TRUNCATED_MESSAGE)
    scans = content[: marker.start()]
    pixels, probed_pixels = (
        np.asarray(imagecodecs.jpeg8_decode(scans + probe + _END_OF_IMAGE_MARKER)) for probe in (b"", _PROBE)
    )
    if not np.array_equal(pixels, probed_pixels):
        raise UnreadableFileError(TRUNCATED_MESSAGE)
    return pixels


class Writer(FormatWriter):
    """Writes an 8-bit JPEG without chroma subsampling, with the input's EXIF data."""

    def __init__(self, request: WriteRequest) -> None:
        super().__init__(request)
        self._pixels = np.empty((*self.spec.like.spatial_shape, self.spec.channel_count), np.uint8)

    def write_block(self, frame_index: int, box: Box, block: Block) -> None:
        self.reject_unmarked_pixels(block)
        for channel, values in enumerate(block.data):
            self._pixels[..., channel][box.slices[1:]] = values

    def finalize(self) -> None:
        pixels = self._pixels[0] if self.spec.channel_count == 3 else self._pixels[0, ..., 0]
        header = self.spec.like.metadata.get_header(PillowHeader) or PillowHeader()
        units_header = self.request.units.get_header(PillowHeader) or PillowHeader()
        with self.request.path.open("wb") as file:
            PIL.Image.fromarray(pixels).save(
                file,
                "JPEG",
                quality=_QUALITY,
                subsampling=0,
                icc_profile=units_header.icc_profile,
                exif=header.exif,
            )
