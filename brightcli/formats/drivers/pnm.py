"""The Netpbm formats. Only PBM uses Pillow, which reduces 16-bit color to 8 bits and lacks color PFM."""

import re

import numpy as np

from brightcli.blocks import Array
from brightcli.formats.base import ReadRequest
from brightcli.formats.errors import INVALID_HEADER_MESSAGE, UnreadableFileError
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import (
    CallbackRaster,
    Index,
    Raster,
    apply_orientation,
    create_in_memory_raster,
    open_raw_array,
)

_PBM_SIGNATURES = (b"P1", b"P4")
_HEADER_PATTERN = re.compile(rb"P([2356fF])" + rb"(?:\s|#[^\n\r]*+)++([-+.\deE]+)" * 3 + rb"\s")
_MAX_HEADER_BYTES = 1 << 16
_COLOR_VARIANTS, _ASCII_VARIANTS, _FLOAT_VARIANTS = b"36F", b"23", b"fF"
_BOTTOM_UP_ORIENTATION = 4


def open_raster(request: ReadRequest) -> tuple[Raster, Metadata]:
    """Open a PBM, PGM, PPM or PFM file. Binary PGM, PPM and PFM are streamed."""
    with request.path.open("rb") as file:
        prefix = file.read(_MAX_HEADER_BYTES)
    if prefix.startswith(_PBM_SIGNATURES):
        from brightcli.formats.drivers.pillow import PillowFile

        pillow_file = PillowFile(request.path, "PPM")
        return pillow_file.create_raster(), pillow_file.metadata
    header = _HEADER_PATTERN.match(prefix)
    if not header:
        raise UnreadableFileError(INVALID_HEADER_MESSAGE)
    variant, width, height, scale = header.groups()
    shape = (int(height), int(width), 3 if variant in _COLOR_VARIANTS else 1)
    data_offset = header.end()

    def open_binary_pixels(dtype: str) -> Raster:
        array = open_raw_array(request.open_input_file(), shape, np.dtype(dtype), data_offset)
        return CallbackRaster("YXS", shape, dtype, array.__getitem__)

    if variant in _FLOAT_VARIANTS:
        stored = open_binary_pixels("<f4" if float(scale) < 0 else ">f4")
        return apply_orientation(stored, _BOTTOM_UP_ORIENTATION), Metadata()
    max_value = int(scale)
    dtype = "u1" if max_value < 256 else ">u2"

    def parse_ascii_pixels() -> Array:
        text = re.sub(rb"#.*", b"", request.path.read_bytes()[data_offset:])
        return np.array(text.split(), dtype)

    if variant in _ASCII_VARIANTS:
        stored = create_in_memory_raster("YXS", shape, dtype, parse_ascii_pixels)
    else:
        stored = open_binary_pixels(dtype)
    return stored if max_value >= 255 or request.as_overlay else _scale_levels(stored, max_value), Metadata()


def _scale_levels(stored: Raster, max_value: int) -> Raster:
    """Return `stored` with the range 0 to `max_value` mapped to 0 to 255."""
    levels: Array = np.rint(np.linspace(0, 255, max_value + 1)).astype(np.uint8)

    def read_samples(index: Index) -> Array:
        scaled: Array = levels.take(stored.read(index).data)
        return scaled

    return CallbackRaster(stored.axes, stored.shape, np.uint8, read_samples)
