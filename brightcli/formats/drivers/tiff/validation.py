"""Detection of damaged TIFF structure. tifffile only logs such damage, and returns the part it can parse."""

import math
import struct
from typing import Any

import tifffile

from brightcli.formats.drivers.tiff.header import GDAL_METADATA_TAG, GDAL_NODATA_TAG
from brightcli.formats.errors import UnreadableFileError
from brightcli.formats.geotiff import GEOTIFF_TAGS

_MIN_VALUE_OFFSET = 8
_BYTES_PER_DATA_TYPE = {code: struct.calcsize(fmt) for code, fmt in tifffile.TIFF.DATA_FORMATS.items()}
_FIRST_PRIVATE_TAG = 32768
# The private tags that define the axes, coordinates or values of an image. Damage to any other is harmless.
_REQUIRED_PRIVATE_TAGS = frozenset(
    (
        *GEOTIFF_TAGS,
        *(GDAL_METADATA_TAG, GDAL_NODATA_TAG),
        *(tifffile.TIFF.TAGS[name] for name in ("CZ_LSMINFO", "UIC1tag", "UIC2tag", "IJMetadata")),
    )
)
# The kinds of series that tifffile falls back to if it cannot use a file's description.
_FALLBACK_SERIES_KINDS = ("generic", "uniform")


def validate_structure(tiff: Any) -> None:
    """Raise `UnreadableFileError` if a `tifffile.TiffFile` refers to pages or values that it lacks.

    The offsets of strips and tiles are validated by `PageStack`.
    """
    if not len(tiff.pages) or not tiff.series:
        raise _create_damage_error("it has no readable page")
    _validate_page_chain(tiff)
    _validate_tag_offsets(tiff, tiff.pages.first)
    if tiff.is_imagej and tiff.series[0].kind in _FALLBACK_SERIES_KINDS:
        _validate_imagej_stack(tiff)


def _validate_page_chain(tiff: Any) -> None:
    """Require that the last page that tifffile found ends the linked list of pages."""
    if tiff.is_scanimage and not tiff.is_bigtiff:  # tifffile computes these offsets, which wrap at 2 GiB
        return
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise _create_damage_error(f"the offset that follows page {len(tiff.pages)} is invalid")


def _validate_tag_offsets(tiff: Any, page: Any) -> None:
    """Require that the values of the standard and required private tags of `page` are inside the file."""
    if tiff.is_ndpi:  # the high bits of its offsets are stored outside the entries
        return
    file, layout = tiff.filehandle, tiff.tiff
    file.seek(page.offset)
    (entry_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    entries = file.read(entry_count * layout.tagsize)
    for code, data_type, value_count, value_field in struct.iter_unpack(layout.tagheaderformat, entries):
        # The specification requires readers to skip entries of unknown type.
        byte_count = value_count * _BYTES_PER_DATA_TYPE.get(data_type, 0)
        if byte_count > len(value_field) and (code < _FIRST_PRIVATE_TAG or code in _REQUIRED_PRIVATE_TAGS):
            (offset,) = struct.unpack(layout.offsetformat, value_field)
            if not _MIN_VALUE_OFFSET <= offset <= file.size - byte_count:
                raise _create_damage_error(f"tag {code} has the invalid offset {offset}")


def _validate_imagej_stack(tiff: Any) -> None:
    """Require that a stack that lists only its first page, as large ones do, has all of its planes."""
    fields, page = tiff.imagej_metadata or {}, tiff.pages.first
    if len(tiff.pages) > 1 or not page.is_final or page.offset > page.dataoffsets[0]:
        return
    plane_count = math.prod(fields.get(key, 1) for key in ("frames", "slices", "channels"))
    # A file with exactly one plane is a page that was extracted with the description of its stack.
    if page.nbytes < tiff.filehandle.size - page.dataoffsets[0] < plane_count * page.nbytes:
        raise _create_damage_error(f"it has fewer than the {plane_count} planes of its ImageJ description")


def _create_damage_error(cause: str) -> UnreadableFileError:
    return UnreadableFileError(f"the file is damaged or truncated: {cause}")
