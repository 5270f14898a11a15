"""The contract of every driver, tested on images that other libraries saved in each lossless encoding."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import imagecodecs
import nibabel
import numpy as np
import pytest
import skimage.io
import tifffile
from astropy.io import fits
from PIL import Image

from brightcli import formats
from brightcli.blocks import Box
from brightcli.errors import BrightcliError
from tests.support.formats import generate_noise, read_frames, read_plane, save_geotiff

# Only `configure_libraries` suppresses these warnings, and it is tested in a subprocess.
pytestmark = pytest.mark.filterwarnings("ignore:::astropy", "ignore:::PIL")

GRAY, GRAY_16_BIT = generate_noise((45, 70)), generate_noise((45, 70), "uint16")
COLOR, COLOR_16_BIT = generate_noise((45, 70, 3)), generate_noise((45, 70, 3), "uint16")
SIGNED, FLOAT = generate_noise((45, 70), "int16"), generate_noise((45, 70), "float32")
BINARY = (GRAY > 127) * np.uint8(255)
PALETTE = generate_noise((256, 3), seed=1)
PERMUTATION = np.random.default_rng(0).permutation(256).astype(np.uint8)


def make_tiff_saver(convert=lambda data: data, **options):
    return lambda path, data: tifffile.imwrite(path, convert(data), **options)


def make_pillow_saver(**options):
    return lambda path, data: Image.fromarray(data).save(path, **options)


def make_codec_saver(encode, **options):
    return lambda path, data: path.write_bytes(encode(data, **options))


def make_gdal_saver(**profile):
    return lambda path, data: save_geotiff(path, np.moveaxis(np.atleast_3d(data), -1, 0), **profile)


def make_palette_saver(indices, palette):
    def save(path, _):
        image = Image.fromarray(indices)
        image.putpalette(palette.tobytes())
        image.save(path)

    return save


def make_pnm_saver(header):
    return lambda path, data: path.write_bytes(header + data.astype(data.dtype.newbyteorder(">")).tobytes())


def make_nifti_saver(image_class=nibabel.Nifti1Image, byte_order="<"):
    def save(path, data):
        header = image_class.header_class(endianness=byte_order)
        image_class(data.T, np.eye(4), header, dtype=data.dtype).to_filename(path)

    return save


def save_fits(path, data):
    fits.writeto(path, data if data.ndim == 2 else np.moveaxis(data, -1, 0))


def make_fits_extension_saver(hdu_class):
    return lambda path, data: fits.HDUList([fits.PrimaryHDU(), hdu_class(data)]).writeto(path)


def to_planar(data):
    return np.moveaxis(data, -1, 0)


def save_pyramid(path, data):
    with tifffile.TiffWriter(path) as file:
        file.write(data, tile=(16, 16), subifds=1)
        file.write(data[::2, ::2], tile=(16, 16), subfiletype=1)


def to_cmyk(data):
    return np.dstack([255 - data, np.zeros_like(data[..., 0])])


save_permuted_gray_palette = make_palette_saver(
    np.argsort(PERMUTATION).astype(np.uint8)[GRAY], PERMUTATION.repeat(3)
)
ENCODINGS = {
    "plain.tif": (GRAY_16_BIT, make_tiff_saver()),
    "UPPER [1] é.TIFF": (GRAY, make_tiff_saver()),
    "strips.tif": (GRAY_16_BIT, make_tiff_saver(rowsperstrip=4)),
    "big_endian.tif": (COLOR_16_BIT, make_tiff_saver(byteorder=">", bigtiff=True)),
    "big_endian_lzw.tif": (
        GRAY_16_BIT,
        make_tiff_saver(byteorder=">", compression="lzw", predictor=True, rowsperstrip=7),
    ),
    "raw_tiles.tif": (SIGNED, make_tiff_saver(tile=(16, 32), byteorder=">")),
    "zstd_tiles.tif": (COLOR, make_tiff_saver(tile=(32, 16), compression="zstd")),
    "packbits.tif": (GRAY, make_tiff_saver(compression="packbits")),
    "planar.tif": (COLOR_16_BIT, make_tiff_saver(to_planar, photometric="rgb")),
    "planar_tiles.tif": (
        COLOR,
        make_tiff_saver(to_planar, photometric="rgb", tile=(16, 16), compression="zlib"),
    ),
    "float_predictor.tif": (FLOAT, make_tiff_saver(compression="zlib", predictor=True)),
    "half.tif": (
        FLOAT.astype("float16").astype("float32"),
        make_tiff_saver(lambda data: data.astype("float16")),
    ),
    "double.tif": (generate_noise((45, 70), "float64"), make_tiff_saver()),
    "long.tif": (generate_noise((45, 70), "int64"), make_tiff_saver()),
    "twelve_bits.tif": (GRAY_16_BIT >> 4, make_gdal_saver(nbits=12)),
    "bilevel.tif": (BINARY, make_tiff_saver(lambda data: data > 0, photometric="minisblack")),
    "boolean.tif": (BINARY, make_tiff_saver(lambda data: data > 0)),
    "bilevel_min_is_white.tif": (
        BINARY,
        make_tiff_saver(lambda data: data == 0, metadata=None, software="a scanner"),
    ),
    "fax.tif": (BINARY, lambda path, data: Image.fromarray(data > 0).save(path, compression="group4")),
    "min_is_white.tif": (GRAY_16_BIT, make_tiff_saver(np.invert, photometric="miniswhite")),
    "palette.tif": (PALETTE[GRAY], make_palette_saver(GRAY, PALETTE)),
    "gray_palette.tif": (GRAY, save_permuted_gray_palette),
    "cmyk.tif": (COLOR, make_tiff_saver(to_cmyk, photometric="separated")),
    "pyramid.tif": (GRAY_16_BIT, save_pyramid),
    "imagej.tif": (COLOR, make_tiff_saver(to_planar, imagej=True, metadata={"axes": "CYX"})),
    "imagej_lut.tif": (GRAY, make_tiff_saver(imagej=True, colormap=PALETTE.T * np.uint16(257))),
    "channels.ome.tif": (
        COLOR,
        make_tiff_saver(to_planar, photometric="minisblack", metadata={"axes": "CYX"}),
    ),
    "labeled.tif": (COLOR, make_tiff_saver(photometric="minisblack", metadata={"axes": "YXC"})),
    "bands_last.tif": (generate_noise((45, 70, 6)), make_tiff_saver()),
    "four_bands.tif": (generate_noise((45, 70, 4), "uint16"), make_tiff_saver()),
    "four_bands_gdal.tif": (generate_noise((45, 70, 4)), make_gdal_saver()),
    "cog.tif": (COLOR_16_BIT, make_gdal_saver(driver="COG")),
    "gray.png": (GRAY, make_pillow_saver()),
    "color_16_bit.png": (COLOR_16_BIT, make_codec_saver(imagecodecs.png_encode)),
    "bilevel.png": (BINARY, lambda path, data: Image.fromarray(data > 0).save(path)),
    "palette.png": (PALETTE[GRAY], make_palette_saver(GRAY, PALETTE)),
    "gray_palette.png": (GRAY, save_permuted_gray_palette),
    "png_content.jpg": (COLOR, make_pillow_saver(format="PNG")),
    "color.bmp": (COLOR, make_pillow_saver()),
    "gray.bmp": (GRAY, make_pillow_saver()),
    "bilevel.bmp": (BINARY, lambda path, data: Image.fromarray(data > 0).save(path)),
    "palette.bmp": (PALETTE[GRAY], make_palette_saver(GRAY, PALETTE)),
    "bmp_content.tif": (COLOR, make_pillow_saver(format="BMP")),
    "gray.gif": (GRAY, make_pillow_saver()),
    "gray_palette.gif": (GRAY, save_permuted_gray_palette),
    "bilevel.pbm": (BINARY, lambda path, data: Image.fromarray(data > 0).save(path)),
    "gray_palette.bmp": (GRAY, save_permuted_gray_palette),
    "palette.gif": (PALETTE[GRAY], make_palette_saver(GRAY, PALETTE)),
    "lossless.webp": (COLOR, make_pillow_saver(lossless=True)),
    "signed.jp2": (SIGNED, make_codec_saver(imagecodecs.jpeg2k_encode, level=0)),
    "color.j2k": (COLOR, make_codec_saver(imagecodecs.jpeg2k_encode, level=0, codecformat="j2k")),
    "gray.pgm": (GRAY, make_pillow_saver()),
    "color_16_bit.ppm": (COLOR_16_BIT, make_pnm_saver(b"P6\n# a comment\n70 45\n65535\n")),
    "plain.nii": (SIGNED, make_nifti_saver()),
    "big_endian.nii.gz": (FLOAT, make_nifti_saver(byte_order=">")),
    "nifti2.nii": (GRAY_16_BIT, make_nifti_saver(nibabel.Nifti2Image)),
    "unsigned.fits": (GRAY_16_BIT, save_fits),
    "signed_bytes.fit": (generate_noise((45, 70), "int8"), save_fits),
    "color.fits.gz": (COLOR_16_BIT, save_fits),
    "extension.fits": (FLOAT, make_fits_extension_saver(fits.ImageHDU)),
    "rice.fits.fz": (GRAY_16_BIT, make_fits_extension_saver(fits.CompImageHDU)),
}


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    sample_directory = tmp_path_factory.mktemp("samples")
    for name, (data, save) in ENCODINGS.items():
        save(sample_directory / name, data)
    return sample_directory


@pytest.mark.parametrize("name", ENCODINGS)
def test_pixels_are_read_exactly(sample_directory, name):
    assert formats.is_image_name(name)
    np.testing.assert_array_equal(read_plane(sample_directory / name), ENCODINGS[name][0], strict=True)
    assert read_frames(sample_directory / name)[1].all()


@pytest.mark.parametrize("name", ENCODINGS)
def test_concurrent_random_boxes_match_the_full_image(sample_directory, name):
    expected = to_planar(np.atleast_3d(ENCODINGS[name][0]))[:, None]
    rng = np.random.default_rng(1)
    starts = rng.integers(0, (1, 45, 70), (24, 3))
    stops = rng.integers(starts + 1, (2, 46, 71))
    boxes = [Box(tuple(a), tuple(b)) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
    with formats.open_image(sample_directory / name) as image, ThreadPoolExecutor(3) as pool:
        for box, block in zip(boxes, pool.map(image.frames[0].read, boxes), strict=True):
            np.testing.assert_array_equal(block.data, expected[box.slices], strict=True)


@pytest.mark.parametrize("name", ENCODINGS)
def test_truncated_file_is_rejected_by_name_unless_pixels_are_intact(sample_directory, tmp_path, name):
    content, truncated_path = (sample_directory / name).read_bytes(), tmp_path / name
    error_messages = []
    for length in (0, 3, 20, 150, *(len(content) * tenth // 10 for tenth in (2, 5, 9)), len(content) - 9):
        truncated_path.write_bytes(content[:length])
        try:
            np.testing.assert_array_equal(read_plane(truncated_path), ENCODINGS[name][0])
        except BrightcliError as error:
            error_messages.append(str(error))
    assert len(error_messages) >= 5
    assert all(message.startswith(str(truncated_path)) and "\n" not in message for message in error_messages)


@pytest.mark.parametrize("name", ENCODINGS)
def test_nodata_override_applies_to_every_format(sample_directory, name):
    value = ENCODINGS[name][0].flat[0]
    data, valid = read_frames(sample_directory / name, nodata=value.item())
    np.testing.assert_array_equal(valid, data != value)


@pytest.mark.parametrize("name", ENCODINGS)
def test_close_releases_all_file_descriptors(sample_directory, name):
    descriptor_count = len(os.listdir("/dev/fd"))
    with formats.open_image(sample_directory / name) as image:
        image.frames[0].read(Box((0, 0, 0), (1, 1, 1)))
    assert len(os.listdir("/dev/fd")) <= descriptor_count


def run_python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )


def test_configured_libraries_print_nothing_for_intact_or_truncated_files(sample_directory, tmp_path):
    for name in ENCODINGS:
        content = (sample_directory / name).read_bytes()
        (tmp_path / name).write_bytes(content[: len(content) // 2])
    code = (
        "import sys, pathlib, contextlib\n"
        "from brightcli import blocks, errors, formats\n"
        "formats.configure_libraries()\n"
        "for path in (path for name in sys.argv[1:] for path in pathlib.Path(name).iterdir()):\n"
        "    with contextlib.suppress(errors.BrightcliError), formats.open_image(path) as image:\n"
        "        blocks.collect_blocks(image.frames[0])\n"
    )
    process = run_python(code, sample_directory, tmp_path)
    assert process.stdout + process.stderr == ""


def test_plain_tiff_imports_no_heavy_library(sample_directory):
    code = (
        "import sys; from brightcli import blocks, formats\n"
        "blocks.collect_blocks(formats.open_image(sys.argv[1]).frames[0]); print(*sys.modules)"
    )
    module_names = set(run_python(code, sample_directory / "plain.tif").stdout.split())
    assert not module_names & {"PIL", "scipy", "skimage", "nibabel", "astropy"}


@pytest.mark.parametrize("name", ["color.bmp", "gray_palette.gif", "lossless.webp"])
def test_still_images_are_decoded_by_scikit_image_without_warnings(sample_directory, monkeypatch, name):
    imread = Mock(wraps=skimage.io.imread)
    monkeypatch.setattr(skimage.io, "imread", imread)
    with warnings.catch_warnings(action="error"), formats.open_image(sample_directory / name) as image:
        imread.assert_not_called()
        image.frames[0].read(Box((0, 0, 0), (1, 1, 1)))
    imread.assert_called_once()


def test_importing_drivers_changes_no_global_setting():
    code = (
        "import logging, warnings\n"
        "import astropy.io.fits, imagecodecs, nibabel, PIL.Image, skimage.io, tifffile\n"
        "def get_settings():\n"
        "    loggers = map(logging.getLogger, ['PIL', 'imagecodecs', 'nibabel.global', 'tifffile'])\n"
        "    logger_settings = [(logger.level, logger.filters[:]) for logger in loggers]\n"
        "    return warnings.filters[:], logger_settings, PIL.Image.MAX_IMAGE_PIXELS\n"
        "expected = get_settings()\n"
        "from brightcli.formats.registry import DRIVERS\n"
        "modules = [driver.load_module() for driver in DRIVERS]\n"
        "print(get_settings() == expected)"
    )
    assert run_python(code).stdout == "True\n"
