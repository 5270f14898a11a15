"""JPEG 2000, signed or unsigned, with the GeoJP2 or GMLJP2 georeference of satellite products."""

import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np

from brightcli.blocks import Array, get_runtime
from brightcli.formats.base import ReadRequest
from brightcli.formats.errors import TRUNCATED_MESSAGE, UnreadableFileError
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import Raster, create_in_memory_raster

_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
_END_OF_CODESTREAM_MARKER = b"\xff\xd9"
# The UUID of a GeoJP2 box and the label of a GMLJP2 box, by box type.
_GEOREFERENCE_SIGNATURES = {b"uuid": bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03"), b"asoc": b"gml.data"}
_ALPHA_CHANNEL_TYPES = (1, 2)


class _ContainerBox(NamedTuple):
    """A box of the JP2 container, with the file offsets of its content."""

    box_type: bytes
    start: int
    stop: int


def open_raster(request: ReadRequest) -> tuple[Raster, Metadata]:
    """Open a JP2 container or a raw codestream."""
    path, metadata = request.path, Metadata()
    has_alpha = False
    codestream = _ContainerBox(b"jp2c", 0, path.stat().st_size)
    with path.open("rb") as file:
        is_raw_codestream = file.read(4) == _CODESTREAM_SIGNATURE
        for box in [] if is_raw_codestream else list(_iter_boxes(file, 0, codestream.stop)):
            file.seek(box.start)
            if box.box_type == b"jp2c":
                codestream = box
            elif box.box_type == b"pclr":
                raise UnreadableFileError("JPEG 2000 with a palette is not supported; run: magick IN out.tif")
            elif box.box_type == b"cdef":
                has_alpha = _is_last_channel_alpha(file.read(box.stop - box.start))
            elif (signature := _GEOREFERENCE_SIGNATURES.get(box.box_type)) and signature in file.read(32):
                metadata.georeferenced_jp2 = path
        shape, dtype = _parse_codestream_header(file, codestream)
    thread_count = get_runtime().thread_count

    def decode_pixels() -> Array:
        return np.asarray(imagecodecs.jpeg2k_decode(path.read_bytes(), planar=False, numthreads=thread_count))

    return create_in_memory_raster("YXS", shape, dtype, decode_pixels, has_alpha), metadata


def _iter_boxes(file: IO[bytes], offset: int, stop: int) -> Iterator[_ContainerBox]:
    """Yield the boxes from `offset` to `stop`, with the header superbox replaced by its children."""
    while offset + 8 <= stop:
        file.seek(offset)
        length, box_type = struct.unpack(">I4s", file.read(8))
        length = int.from_bytes(file.read(8)) if length == 1 else length or stop - offset
        if length < 8 or offset + length > stop:
            raise UnreadableFileError(TRUNCATED_MESSAGE)
        box = _ContainerBox(box_type, file.tell(), offset + length)
        yield from _iter_boxes(file, box.start, box.stop) if box_type == b"jp2h" else [box]
        offset = box.stop


def _is_last_channel_alpha(channel_definitions: bytes) -> bool:
    entries = struct.iter_unpack(">3H", channel_definitions[2:])
    channel_types = {channel: channel_type for channel, channel_type, _ in entries}
    return len(channel_types) > 1 and channel_types[max(channel_types)] in _ALPHA_CHANNEL_TYPES


def _parse_codestream_header(
    file: IO[bytes], codestream: _ContainerBox
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape (Y, X, S) and the data type."""
    # The decoder would pad a truncated codestream.
    file.seek(max(codestream.start, codestream.stop - 16))
    if _END_OF_CODESTREAM_MARKER not in file.read(16):
        raise UnreadableFileError(TRUNCATED_MESSAGE)
    file.seek(codestream.start + 8)
    right, bottom, left, top, sample_count, precision = struct.unpack(">4I16xHB", file.read(35))
    bit_depth, is_signed = (precision & 0x7F) + 1, precision & 0x80
    itemsize = 1 if bit_depth <= 8 else 2 if bit_depth <= 16 else 4
    return (bottom - top, right - left, sample_count), np.dtype(f"{'i' if is_signed else 'u'}{itemsize}")
