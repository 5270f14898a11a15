"""Pixel sizes, world coordinates and the comparison of grids."""

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from astropy.io import fits
from astropy.wcs import WCS
from PIL import Image
from rasterio import Affine

from brightcli import formats
from brightcli.errors import BrightcliError
from tests.support.formats import generate_noise, save_geotiff

BAND = generate_noise((1, 20, 30))


def read_spacing(path):
    """Return the sizes in (Z, Y, X) order, their unit and the warning."""
    with formats.open_image(path) as image:
        spacing = image.spacing
        return spacing and spacing.xyz[::-1], spacing and spacing.unit, image.spacing_warning


def compare_grids(first, second, **options):
    with formats.open_image(first) as a, formats.open_image(second) as b:
        formats.require_same_grid(a, b, **options)


def save_sky_image(path, ra):
    cards = {
        "CTYPE1": "RA---TAN",
        "CTYPE2": "DEC--TAN",
        "CRVAL1": ra,
        "CRVAL2": 60.0,
        "CRPIX1": 5,
        "CRPIX2": 5,
    }
    fits.writeto(path, BAND[0], fits.Header(cards | {"CDELT1": -0.001, "CDELT2": 0.001}))
    return path


@pytest.mark.parametrize(
    ("crs", "transform", "area"),
    [
        ("EPSG:32633", Affine.scale(10, -20), 200),
        ("EPSG:32633", Affine(8, 17, 0, 6, -12.25, 0), 200),
        ("EPSG:2263", Affine.scale(10, -10), 9.290341),
    ],
)
def test_projected_areas_are_in_square_meters(tmp_path, crs, transform, area):
    size, unit, warning = read_spacing(save_geotiff(tmp_path / "a.tif", BAND, crs=crs, transform=transform))
    assert (np.prod(size), unit, warning) == (pytest.approx(area), "m", None)


def test_unitless_transform_gives_no_spacing(tmp_path):
    path = save_geotiff(tmp_path / "a.tif", BAND, crs=None, transform=Affine.scale(0.1, -0.1))
    size, _, warning = read_spacing(path)
    assert size is None
    assert "no stated unit" in warning


@pytest.mark.parametrize(
    "options",
    [
        {"resolution": (72, 72), "resolutionunit": "inch"},
        {"resolution": (37.8, 37.8), "resolutionunit": "centimeter"},
        {"resolution": (300, 300), "imagej": True, "metadata": {"unit": "inch"}},
        {"resolution": (28.346, 28.346), "imagej": True, "metadata": {"unit": "cm"}},
        {"resolution": (2, 2), "imagej": True, "metadata": {"unit": "pixel"}},
    ],
)
def test_default_dpi_gives_no_spacing(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", BAND[0], **options)
    assert read_spacing(tmp_path / "a.tif")[0] is None


def test_voxel_sizes_are_read_from_imagej_ome_and_nifti(tmp_path):
    volume = generate_noise((5, 20, 30))
    fields = {"axes": "ZYX", "unit": "micron", "spacing": 3}
    tifffile.imwrite(tmp_path / "a.tif", volume, imagej=True, resolution=(4, 2), metadata=fields)
    assert read_spacing(tmp_path / "a.tif") == ((3, 0.5, 0.25), "um", None)
    fields = {"axes": "ZYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}
    tifffile.imwrite(tmp_path / "no_z.ome.tif", volume, metadata=fields)
    assert "between slices" in read_spacing(tmp_path / "no_z.ome.tif")[2]
    fields |= {"PhysicalSizeZ": 3000, "PhysicalSizeZUnit": "nm"}
    tifffile.imwrite(tmp_path / "a.ome.tif", volume, metadata=fields)
    assert read_spacing(tmp_path / "a.ome.tif") == (pytest.approx((3, 0.5, 0.25)), "um", None)
    nibabel.Nifti1Image(volume.T, np.diag([-0.25, 0.5, 3, 1])).to_filename(tmp_path / "a.nii")
    assert read_spacing(tmp_path / "a.nii") == ((3, 0.5, 0.25), "mm", None)


@pytest.mark.parametrize("storage", ["Area", "Point", "world file", "auxiliary", "jp2"])
def test_world_coordinates_match_gdal(tmp_path, storage):
    transform = Affine(8, 12, 5e5, 6, -16, 4e6)
    name, profile = {
        "world file": ("a.png", {"driver": "PNG", "worldfile": "yes"}),
        "auxiliary": ("a.png", {"driver": "PNG"}),
        "jp2": ("a.jp2", {"driver": "JP2OpenJPEG"}),
    }.get(storage, ("a.tif", {}))
    path = save_geotiff(tmp_path / name, BAND, transform=transform, **profile)
    if storage == "Point":
        with rasterio.open(path, "r+") as file:
            file.update_tags(AREA_OR_POINT="Point")
    if storage == "world file":
        (tmp_path / "a.png.aux.xml").unlink()
    with formats.open_image(path) as image, rasterio.open(path) as file:
        assert image.georeference.pixel_to_world(np.array([[0, 3, 7]]))[0] == pytest.approx(
            file.xy(3, 7), abs=1e-4
        )


def test_sky_coordinates_match_astropy(tmp_path):
    path = save_sky_image(tmp_path / "a.fits", 10.0)
    with formats.open_image(path) as image:
        assert image.georeference.axis_names == ("ra", "dec")
        expected = np.array(WCS(fits.getheader(path)).pixel_to_world_values(7, 3))
        assert image.georeference.pixel_to_world(np.array([[0, 3, 7]]))[0] == pytest.approx(expected)


def test_grid_offset_must_be_within_tolerance(tmp_path):
    first = save_geotiff(tmp_path / "a.tif", BAND)
    compare_grids(
        first, save_geotiff(tmp_path / "b.tif", BAND, transform=Affine(30, 0, 5e5 + 0.3, 0, -30, 4e6))
    )
    shifted = save_geotiff(tmp_path / "c.tif", BAND, transform=Affine(30, 0, 5e5 + 15, 0, -30, 4e6))
    with pytest.raises(BrightcliError, match=r"0\.50 pixels apart.*gdalwarp.*--ignore-grid"):
        compare_grids(first, shifted)
    compare_grids(first, shifted, ignore_grid=True)
    with pytest.raises(BrightcliError, match="EPSG:32633 and EPSG:32634"):
        compare_grids(first, save_geotiff(tmp_path / "d.tif", BAND, crs="EPSG:32634"))
    Image.fromarray(generate_noise((20, 30, 3))).save(tmp_path / "plain.png")
    compare_grids(first, tmp_path / "plain.png")


def test_flipped_shifted_and_rescaled_grids_are_rejected(tmp_path):
    for name, x_scale in (("a", 1), ("b", -1)):
        nibabel.Nifti1Image(generate_noise((6, 5, 4)), np.diag([x_scale, 1, 1, 1])).to_filename(
            tmp_path / f"{name}.nii"
        )
        tifffile.imwrite(
            tmp_path / f"{name}.tif",
            BAND[0],
            imagej=True,
            resolution=(3 + x_scale,) * 2,
            metadata={"unit": "um"},
        )
    with pytest.raises(BrightcliError, match="pixels apart"):
        compare_grids(tmp_path / "a.nii", tmp_path / "b.nii")
    with pytest.raises(BrightcliError, match=r"0\.25 x 0\.25 um and 0\.5 x 0\.5 um"):
        compare_grids(tmp_path / "a.tif", tmp_path / "b.tif")
    with pytest.raises(BrightcliError, match=r"2\.00 pixels apart"):
        compare_grids(save_sky_image(tmp_path / "a.fits", 10.0), save_sky_image(tmp_path / "b.fits", 10.004))


def test_shapes_must_match_even_with_ignore_grid(tmp_path):
    for name, shape in (("a", (20, 30)), ("b", (30, 20)), ("series", (5, 20, 30))):
        tifffile.imwrite(
            tmp_path / f"{name}.tif", generate_noise(shape), metadata={"axes": "TYX"[-len(shape) :]}
        )
    with pytest.raises(BrightcliError, match=r"30 x 20.*20 x 30.*resample"):
        compare_grids(tmp_path / "a.tif", tmp_path / "b.tif", ignore_grid=True)
    with pytest.raises(BrightcliError, match="5 time points"):
        compare_grids(tmp_path / "series.tif", tmp_path / "a.tif")
    compare_grids(tmp_path / "series.tif", tmp_path / "a.tif", shared=True)


def test_ome_pixel_size_that_equals_a_default_dpi_is_kept(tmp_path):
    fields = {"PhysicalSizeX": 352.7778, "PhysicalSizeY": 352.7778}
    tifffile.imwrite(tmp_path / "a.tif", BAND[0], ome=True, metadata=fields)
    assert read_spacing(tmp_path / "a.tif")[0] == (352.7778, 352.7778)
