"""Damaged TIFF structure is rejected, although tifffile only logs it."""

import logging
import struct

import pytest
import tifffile
from numpy.testing import assert_array_equal

from brightcli import formats
from brightcli.errors import BrightcliError
from tests.support.formats import generate_noise, read_frames

STACK = generate_noise((5, 9, 11))


@pytest.fixture(autouse=True)
def disable_logging():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(params=[{}, {"bigtiff": True}, {"byteorder": ">"}], ids=["classic", "bigtiff", "big_endian"])
def stack_path(tmp_path, request):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, metadata=None, compression="zlib", software="a long name", **request.param)
    assert_array_equal(read_frames(path)[0][0, 0], STACK)
    return path


def write_offset(path, position, offset):
    with tifffile.TiffFile(path) as tiff:
        content = struct.pack(tiff.tiff.offsetformat, offset)
    with path.open("r+b") as file:
        file.seek(position)
        file.write(content)


@pytest.mark.parametrize("target", ["beyond_end", "last_byte", "first_page"])
def test_invalid_page_offset_is_rejected(stack_path, target):
    with tifffile.TiffFile(stack_path) as tiff:
        position, size = tiff.pages.next_page_offset, tiff.filehandle.size
        offset = {"beyond_end": size + 10, "last_byte": size - 1, "first_page": tiff.pages.first.offset}[
            target
        ]
    write_offset(stack_path, position, offset)
    with pytest.raises(BrightcliError, match=r"a\.tif: .*offset that follows page 5"):
        formats.open_image(stack_path)


@pytest.mark.parametrize("offset", [0, 1 << 30])
def test_invalid_tag_offset_is_rejected(stack_path, offset):
    with tifffile.TiffFile(stack_path) as tiff:
        position = tiff.pages.first.tags["Software"].offset + tiff.tiff.tagsize - tiff.tiff.offsetsize
    write_offset(stack_path, position, offset)
    with pytest.raises(BrightcliError, match=f"tag 305 has the invalid offset {offset}"):
        formats.open_image(stack_path)


def test_truncated_imagej_stack_with_one_listed_page_is_rejected(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    assert_array_equal(read_frames(path)[0][0, 0], STACK)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BrightcliError, match="fewer than the 5 planes"):
        formats.open_image(path)


def test_single_page_with_a_stale_imagej_description_is_read(tmp_path):
    description = "ImageJ=1.54\nimages=5\nslices=5\n"
    tifffile.imwrite(tmp_path / "a.tif", STACK[0], metadata=None, description=description)
    assert_array_equal(read_frames(tmp_path / "a.tif")[0][0, 0], STACK[:1])
