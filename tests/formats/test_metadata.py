"""Channel names, Bayer patterns, units, and the metadata that outputs keep or omit."""

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from astropy.io import fits
from astropy.wcs import WCS
from numpy.testing import assert_array_equal
from PIL import Image, PngImagePlugin

from brightcli import formats
from brightcli.errors import BrightcliError
from tests.support.formats import generate_noise, read_frames, read_plane, save_geotiff, write_image

NAMES = ("red & <near> infrared", "gr\N{LATIN SMALL LETTER U WITH DIAERESIS}n")
DERIVED_DTYPES = {"difference": "f4", "map": "f4", "mask": "u1", "labels": "u4"}


def read_attribute(path, name):
    with formats.open_image(path) as image:
        return getattr(image, name)


def write_normalized(path, image_path, reference_path):
    with formats.open_image(reference_path) as reference:
        return write_image(path, image_path, units_like=reference)


@pytest.mark.parametrize("dialect", ["gdal", "ome", "imagej"])
def test_channel_names_are_read_and_kept(tmp_path, dialect):
    path, data = tmp_path / "in.tif", generate_noise((2, 9, 11))
    if dialect == "gdal":
        assert read_attribute(save_geotiff(path, data), "channel_names") is None
        with rasterio.open(path, "r+") as file:
            file.descriptions = NAMES
    else:
        fields = {"Channel": {"Name": NAMES}} if dialect == "ome" else {"Labels": NAMES}
        tifffile.imwrite(path, data, metadata={"axes": "CYX", **fields}, **{dialect: True})
    output_path = write_image(tmp_path / "a.tif", path)
    assert read_attribute(path, "channel_names") == read_attribute(output_path, "channel_names") == NAMES
    if dialect == "gdal":
        with rasterio.open(output_path) as file:
            assert file.descriptions == NAMES


@pytest.mark.parametrize(
    ("cards", "row_count", "expected"),
    [
        ({}, 4, "RGGB"),
        ({"XBAYROFF": 1}, 4, "GRBG"),
        ({"XBAYROFF": 1, "YBAYROFF": 1}, 4, "BGGR"),
        ({"ROWORDER": "BOTTOM-UP"}, 4, "GBRG"),
        ({"ROWORDER": "BOTTOM-UP"}, 5, "RGGB"),
        ({"BAYERPAT": "NONE"}, 4, None),
    ],
)
def test_fits_bayer_pattern_describes_the_first_stored_pixels(tmp_path, cards, row_count, expected):
    fits.writeto(
        tmp_path / "a.fits", generate_noise((row_count, 6)), fits.Header({"BAYERPAT": "RGGB"} | cards)
    )
    assert read_attribute(tmp_path / "a.fits", "bayer_pattern") == expected


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_bayer_pattern_follows_the_orientation(tmp_path, orientation):
    mosaic = np.tile(np.array([[1, 0], [2, 1]], "u1"), (4, 4))[:7]
    tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, b"\1\0\2\1"), (274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "in.tif", mosaic, photometric="cfa", extratags=tags)
    for path in (tmp_path / "in.tif", write_image(tmp_path / "a.tif", tmp_path / "in.tif")):
        expected = "".join("RGB"[color] for color in read_plane(path)[:2, :2].flat)
        assert read_attribute(path, "bayer_pattern") == expected


def test_output_has_the_gdal_units_of_the_reference(tmp_path):
    for name, scale in (("image.tif", 3.0), ("reference.tif", 0.5)):
        with rasterio.open(save_geotiff(tmp_path / name, generate_noise((2, 9, 11))), "r+") as file:
            file.scales, file.offsets, file.units = (scale, 2 * scale), (-scale, 0), (name, "K")
    path = write_normalized(tmp_path / "a.tif", tmp_path / "image.tif", tmp_path / "reference.tif")
    with rasterio.open(path) as file:
        assert (file.scales, file.offsets, file.units) == ((0.5, 1), (-0.5, 0), ("reference.tif", "K"))


def test_output_has_the_fits_units_of_the_reference(tmp_path):
    image_cards = {"BUNIT": "adu", "GAIN": 2, "SATURATE": 255, "OBJECT": "image"}
    reference_cards = {"BUNIT": "Jy", "GAIN": 3, "MAGZERO": 25, "OBJECT": "reference"}
    for name, cards in (("image.fits", image_cards), ("reference.fits", reference_cards)):
        fits.writeto(tmp_path / name, generate_noise((9, 11)), fits.Header(cards))
    path = write_normalized(tmp_path / "a.fits", tmp_path / "image.fits", tmp_path / "reference.fits")
    header = fits.getheader(path)
    assert {key: header[key] for key in reference_cards} == reference_cards | {"OBJECT": "image"}
    assert "SATURATE" not in header


def test_output_has_the_png_gamma_of_the_reference(tmp_path):
    for name, gamma in (("image.png", 45455), ("reference.png", 100000)):
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"gAMA", gamma.to_bytes(4))
        Image.fromarray(generate_noise((9, 11))).save(tmp_path / name, pnginfo=chunks)
    path = write_normalized(tmp_path / "a.png", tmp_path / "image.png", tmp_path / "reference.png")
    with Image.open(path) as file:
        assert file.info["gamma"] == 1


def test_output_has_the_imagej_calibration_of_the_reference(tmp_path):
    fields = {"cf": 0, "c0": -1000, "c1": 0.5, "vunit": "HU"}
    tifffile.imwrite(tmp_path / "image.tif", generate_noise((9, 11)))
    tifffile.imwrite(tmp_path / "reference.tif", generate_noise((9, 11)), imagej=True, metadata=fields)
    path = write_normalized(tmp_path / "a.tif", tmp_path / "image.tif", tmp_path / "reference.tif")
    with tifffile.TiffFile(path) as file:
        assert fields.items() <= file.imagej_metadata.items()


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".nii", ".fits"])
@pytest.mark.parametrize("like_shape", [(9, 11), (9, 11, 3), (5, 9, 11)])
def test_difference_round_trips_with_its_own_channel_count(tmp_path, suffix, like_shape):
    tifffile.imwrite(tmp_path / "in.tif", generate_noise(like_shape))
    data = generate_noise((1, 2, 5 if like_shape[0] == 5 else 1, 9, 11), "f4") - 100
    path = write_image(tmp_path / f"a{suffix}", tmp_path / "in.tif", "difference", data, data > -30)
    assert_array_equal(read_frames(path)[0], np.where(data > -30, data, np.nan), strict=True)
    with pytest.raises(BrightcliError, match="cannot store"):
        write_image(tmp_path / "a.png", tmp_path / "in.tif", "difference", data[:, :1])


@pytest.mark.parametrize("kind", DERIVED_DTYPES)
@pytest.mark.parametrize("suffix", [".nii", ".fits", ".ome.tif", ".tif"])
def test_derived_output_keeps_only_the_geometry(tmp_path, suffix, kind):
    path, pixels = tmp_path / f"in{suffix}", generate_noise((9, 11))
    if suffix == ".nii":
        image = nibabel.Nifti1Image(pixels.T, np.diag([2, -3, 4, 1]))
        for name in ("descrip", "db_name", "aux_file", "intent_name", "data_type"):
            image.header[name] = b"Doe"
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(6, b"Doe"))
        image.to_filename(path)
    elif suffix == ".fits":
        wcs = WCS(naxis=2)
        wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.pc = ["RA---TAN", "DEC--TAN"], [10, 20], [[0, 1e-3], [1e-3, 0]]
        header = wcs.to_header()
        header.update(OBSERVER="Doe", SITELAT="Doe", HISTORY="Doe", COMMENT="Doe")
        fits.writeto(path, pixels, header)
    else:
        fields = {"Name": "Doe", "Channel": {"Name": "Doe"}} if suffix == ".ome.tif" else {"Labels": ["Doe"]}
        tifffile.imwrite(
            path, pixels, imagej=suffix == ".tif", metadata=fields, extratags=[(315, "s", 0, "Doe")]
        )
    data = np.ones((1, 1, 1, 9, 11), DERIVED_DTYPES[kind])
    output_path = write_image(tmp_path / f"a{suffix}", path, kind, data)
    assert b"Doe" not in output_path.read_bytes()
    if suffix == ".nii":
        assert_array_equal(nibabel.load(output_path).affine, image.affine)
    elif suffix == ".fits":
        assert WCS(fits.getheader(output_path)).wcs.compare(WCS(header).wcs)


@pytest.mark.parametrize(("suffix", "expected"), [(".png", 1 / 65535), (".tif", 0)])
def test_map_resolution_is_the_quantization_step(tmp_path, suffix, expected):
    tifffile.imwrite(tmp_path / "in.tif", np.full((9, 11), 0.5, "f4"))
    assert read_attribute(tmp_path / "in.tif", "provenance") is None
    path = write_image(tmp_path / f"a{suffix}", tmp_path / "in.tif", "map")
    assert read_attribute(path, "map_resolution") == expected
