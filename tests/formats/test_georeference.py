"""Georeferences and the mappings between grids, against GDAL, astropy and nibabel."""

import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs import WCS, DistortionLookupTable
from PIL import Image
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint

from brightcli import formats
from brightcli.errors import BrightcliError, ShapeMismatchError
from brightcli.spatial.resampling import transform_points
from tests.support.formats import generate_noise, read_frames, read_plane, save_geotiff, write_image

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

BAND = generate_noise((1, 20, 30))
POINTS = np.array([[0.0, 0], [7, 3], [29, 19]])
UTM_TRANSFORM = Affine(30, 0, 5e5, 0, -30, 4e6)
ALBERS_CRS = "+proj=aea +lat_1=29.5 +lat_2=45.5 +lon_0=-96 +datum=WGS84"


def find_mapping(target_path, source_path):
    with formats.open_image(target_path) as target, formats.open_image(source_path) as source:
        return formats.find_grid_mapping(target, source)


def map_points(target_path, source_path, points=POINTS):
    mapping = find_mapping(target_path, source_path)
    return mapping(points) if callable(mapping) else transform_points(mapping, points)


def read_georeference(path):
    with formats.open_image(path) as image:
        return image.georeference


def assert_matches_gdal(path):
    """Check the coordinates of `path`, and those of a TIFF output, against GDAL's reading of `path`."""
    output_path = write_image(path.with_name("output.tif"), path)
    with rasterio.open(path) as expected, rasterio.open(output_path) as output:
        assert not expected.transform.is_identity
        assert (output.crs, output.transform) == (expected.crs, pytest.approx(expected.transform))
        world = read_georeference(path).pixel_to_world(np.array([[0, 3, 7]]))
        assert world[0] == pytest.approx(expected.xy(3, 7))
        np.testing.assert_array_equal(output.read(), expected.read())


def create_control_points(west):
    return [
        GroundControlPoint(row, column, x=west + column / 100 + row**2 / 1e5, y=50 - row / 100)
        for row in (0, 7, 14, 20)
        for column in (0, 15, 30)
    ]


def save_control_points(path, west, **profile):
    gcps = create_control_points(west)
    return save_geotiff(path, BAND, crs="EPSG:4326", transform=None, gcps=gcps, **profile)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_plain_image_imports_no_coordinate_library(tmp_path, name):
    Image.fromarray(BAND[0]).save(tmp_path / name)
    (tmp_path / f"{name}.aux.xml").write_text("<PAMDataset><Metadata/></PAMDataset>")
    script = f"import sys, brightcli.formats as f; f.open_image({name!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert "brightcli.formats.sidecars" in modules
    assert not {"rasterio", "astropy", "pydicom"} & set(modules)


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:32634", "EPSG:4326", "EPSG:3857"])
def test_mapping_between_projections_matches_gdal(tmp_path, crs):
    (x,), (y,) = warp.transform("EPSG:32633", crs, [5e5 + 70], [4e6 - 50])
    size = 4e-4 if crs == "EPSG:4326" else 45
    transform = Affine(size, 0, x, 0, -size, y)
    source_path = save_geotiff(tmp_path / "b.tif", BAND[:, :11], crs=crs, transform=transform)
    target_path = save_geotiff(tmp_path / "a.tif", BAND)
    world = warp.transform("EPSG:32633", crs, *(UTM_TRANSFORM @ tuple(POINTS.T + 0.5)))
    expected = np.transpose(~transform @ tuple(np.array(world))) - 0.5
    np.testing.assert_allclose(map_points(target_path, source_path), expected, atol=1e-6)
    assert callable(find_mapping(target_path, source_path)) == (crs != "EPSG:32633")


def test_equivalent_crs_definitions_are_one_grid(tmp_path):
    custom_crs = "+proj=tmerc +lon_0=15 +k=0.9996 +x_0=500100 +datum=WGS84"
    other_path = save_geotiff(
        tmp_path / "b.tif", BAND, crs=custom_crs, transform=Affine.translation(100, 0) @ UTM_TRANSFORM
    )
    assert find_mapping(save_geotiff(tmp_path / "a.tif", BAND), other_path) is None


@pytest.mark.parametrize("profile", [{}, {"driver": "PNG"}])
def test_disjoint_custom_crs_is_rejected(tmp_path, profile):
    suffix = ".png" if profile else ".tif"
    first = save_geotiff(tmp_path / f"a{suffix}", BAND, crs=ALBERS_CRS, **profile)
    second = save_geotiff(tmp_path / f"b{suffix}", BAND, crs="+proj=laea +lat_0=52 +datum=WGS84", **profile)
    with pytest.raises(BrightcliError, match="do not overlap"):
        find_mapping(first, second)


def test_small_image_within_a_large_one_overlaps(tmp_path):
    large = save_geotiff(tmp_path / "a.tif", BAND, transform=Affine(3e3, 0, 4.9e5, 0, -3e3, 4.01e6))
    small = save_geotiff(tmp_path / "b.tif", BAND[:, :2, :2])
    assert find_mapping(large, small)[0, 0] == pytest.approx(100)


def test_longitudes_wrap(tmp_path):
    paths = [
        save_geotiff(
            tmp_path / f"{west}.tif", BAND, crs="EPSG:4326", transform=Affine(12, 0, west, 0, -9, 90)
        )
        for west in (-180, 0)
    ]
    np.testing.assert_allclose(map_points(*paths), [[15, 0], [22, 3], [14, 19]], atol=1e-9)


def test_projection_that_is_undefined_in_part_of_the_image(tmp_path):
    crs, transform = "+proj=ortho +datum=WGS84", Affine(5e5, 0, -7.5e6, 0, -7e5, 7e6)
    disk = save_geotiff(tmp_path / "disk.tif", BAND, crs=crs, transform=transform)
    globe = save_geotiff(
        tmp_path / "globe.tif", BAND, crs="EPSG:4326", transform=Affine(12, 0, -180, 0, -9, 90)
    )
    mapped = map_points(globe, disk, np.array([[0, 9.5], [14.5, 9.5]]))
    np.testing.assert_allclose(mapped, [[np.nan, np.nan], [14.5, 9.5]], atol=1e-6)


def test_ground_control_points_are_compared_and_kept(tmp_path):
    first = save_control_points(tmp_path / "a.tif", 10)
    sidecar_image = save_control_points(tmp_path / "b.png", 10, driver="PNG")
    assert find_mapping(first, sidecar_image) is None
    shifted = save_control_points(tmp_path / "c.tif", 10.05)
    np.testing.assert_allclose(map_points(first, shifted), POINTS - [5, 0], atol=0.01)
    with pytest.raises(BrightcliError, match="do not overlap"):
        find_mapping(first, save_control_points(tmp_path / "d.tif", 50))
    with rasterio.open(write_image(tmp_path / "output.tif", sidecar_image)) as output:
        points, crs = output.gcps
    assert crs == "EPSG:4326"
    assert [point.x for point in points] == pytest.approx([point.x for point in create_control_points(10)])


def test_rational_polynomial_coefficients_are_compared(tmp_path):
    def save_scene(name, longitude):
        one, along_longitude, along_latitude = np.eye(20)[:3].tolist()
        rpcs = rasterio.rpc.RPC(
            *(0, 100, 50, -0.1, one, along_latitude, 10, 10, longitude, 0.15, one, along_longitude, 15, 15)
        )
        return save_geotiff(tmp_path / name, BAND, crs=None, transform=None, rpcs=rpcs)

    mapped = map_points(save_scene("a.tif", 10), save_scene("b.tif", 10.05))
    np.testing.assert_allclose(mapped, POINTS - [5, 0], atol=0.01)


def test_missing_crs_is_accepted_only_on_an_equal_grid(tmp_path):
    located = save_geotiff(tmp_path / "a.tif", BAND)
    assert find_mapping(located, save_geotiff(tmp_path / "b.tif", BAND, crs=None)) is None
    shifted = save_geotiff(
        tmp_path / "c.tif", BAND, crs=None, transform=UTM_TRANSFORM @ Affine.translation(2, 0)
    )
    with pytest.raises(BrightcliError, match="only one has a coordinate system"):
        find_mapping(located, shifted)
    tifffile.imwrite(tmp_path / "plain.tif", BAND[0, :10])
    with pytest.raises(ShapeMismatchError, match=r"plain\.tif has no coordinates"):
        find_mapping(located, tmp_path / "plain.tif")


def test_gmljp2_is_read_and_kept(tmp_path):
    profile = {"driver": "JP2OpenJPEG", "geojp2": "no", "gmljp2": "yes", "reversible": "yes", "quality": 100}
    path = save_geotiff(tmp_path / "a.jp2", BAND, **profile)
    (tmp_path / "a.jp2.aux.xml").unlink(missing_ok=True)
    assert_matches_gdal(path)


def test_auxiliary_transform_overrides_the_file_which_overrides_a_world_file(tmp_path):
    path = save_geotiff(tmp_path / "a.tif", BAND)
    (tmp_path / "a.tfw").write_text("2\n0\n0\n-2\n10\n20\n")
    assert_matches_gdal(path)
    (tmp_path / "a.tif.aux.xml").write_text(
        "<PAMDataset><GeoTransform>6e5,10,0,3e6,0,-10</GeoTransform></PAMDataset>"
    )
    assert_matches_gdal(path)
    assert read_georeference(path).spacing.xyz == (10, 10)


@pytest.mark.parametrize("crs", [ALBERS_CRS, "+proj=eqearth +lon_0=20 +datum=WGS84"])
def test_sidecar_crs_is_kept_in_a_tiff(tmp_path, crs):
    path = save_geotiff(tmp_path / "a.png", BAND, crs=crs, driver="PNG")
    assert find_mapping(path, write_image(tmp_path / "output.tif", path)) is None
    with rasterio.open(tmp_path / "output.tif") as output:
        assert output.crs.to_dict()["proj"] == rasterio.CRS.from_string(crs).to_dict()["proj"]


def test_negative_pixel_scale_matches_gdal(tmp_path):
    tags = [(33550, "d", 3, (30, -30, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))]
    tifffile.imwrite(tmp_path / "a.tif", BAND[0], extratags=tags)
    assert_matches_gdal(tmp_path / "a.tif")


def test_world_file_disables_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(BAND[0]).save(tmp_path / "a.jpg", exif=exif)
    assert read_plane(tmp_path / "a.jpg").shape == (30, 20)
    (tmp_path / "a.jgw").write_text("2\n0\n0\n-2\n10\n20\n")
    assert_matches_gdal(tmp_path / "a.jpg")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_georeference_does_not_depend_on_the_file_name(tmp_path):
    path = save_geotiff(tmp_path / "a.tif", BAND).rename(tmp_path / os.fsdecode(b"zip!\xff.tif"))
    assert read_georeference(path).crs == "EPSG:32633"


def test_degenerate_transform_is_ignored_with_a_warning(tmp_path):
    path = save_geotiff(tmp_path / "a.tif", BAND, transform=Affine(30, 30, 5e5, 30, 30, 4e6))
    with formats.open_image(path) as image:
        assert image.georeference is None
        assert "georeference is invalid" in image.warnings[0]


def test_sidecar_nodata_applies_per_band(tmp_path):
    data = generate_noise((3, 20, 30)) // 32
    path = save_geotiff(tmp_path / "a.tif", data, nodata=1, photometric="minisblack")
    bands = "".join(
        f'<PAMRasterBand band="{band}"><NoDataValue>{band + 2}</NoDataValue></PAMRasterBand>'
        for band in (2, 3)
    )
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    with rasterio.open(path) as file:
        assert file.nodatavals == (1, 4, 5)
        np.testing.assert_array_equal(read_frames(path)[1][0, :, 0], file.read_masks() > 0)
    assert read_frames(path, nodata="none")[1].all()


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:3857", Affine(30, 0, 1e6, 0, -30, 8.4e6)),
        ("ESRI:102100", Affine(30, 0, 1e6, 0, -30, 8.4e6)),
        ("EPSG:4326", Affine(2e-4, 0, 10, 0, -2e-4, 60)),
        ("EPSG:3006", Affine(30, 0, 5e5, 0, -30, 6.6e6)),
        ("EPSG:3413", Affine(30, 0, -100, 0, -30, 100)),
    ],
)
def test_pixel_area_matches_an_equal_area_projection(tmp_path, crs, transform):
    path = save_geotiff(tmp_path / "a.tif", BAND, crs=crs, transform=transform, geotiff_version="1.1")
    corners = transform @ (np.array([15, 16, 15]), np.array([10, 10, 11]))
    x, y = np.array(warp.transform(crs, "EPSG:6931", *corners))
    expected_area = abs(np.linalg.det([x[1:] - x[0], y[1:] - y[0]]))
    with formats.open_image(path) as image:
        assert (image.spacing.pixel_volume, image.spacing_warning) == (
            pytest.approx(expected_area, rel=2e-3),
            None,
        )
        lonlat = image.georeference.pixel_to_lonlat(np.array([[0, 9.5, 14.5]]))
    assert lonlat[0] == pytest.approx(np.array(warp.transform(crs, "EPSG:4326", *corners))[:, 0])


def test_other_planet_has_projected_areas_and_no_longitudes(tmp_path):
    path = save_geotiff(tmp_path / "a.tif", BAND, crs="IAU_2015:49910", transform=Affine.scale(30, -30))
    with formats.open_image(path) as image:
        assert (image.spacing.xyz, image.georeference.pixel_to_lonlat) == ((30, 30), None)
        assert "not on Earth" in image.spacing_warning
    with pytest.raises(BrightcliError, match="unrelated coordinate systems"):
        find_mapping(path, save_geotiff(tmp_path / "b.tif", BAND))


def create_header(types=("RA---TAN", "DEC--TAN"), center=(150, 30), step=1e-3, **cards):
    header = fits.Header({"CRPIX1": 15.5, "CRPIX2": 10.5, "CDELT1": -step, "CDELT2": step, **cards})
    header.update(CTYPE1=types[0], CTYPE2=types[1], CRVAL1=center[0], CRVAL2=center[1])
    return header


def save_fits(path, header, data=BAND[0]):
    fits.writeto(path, data, header)
    return path


def create_sky_cases():
    center = SkyCoord(150, 30, unit="deg")
    galactic, fk4 = center.galactic.spherical, center.fk4.spherical
    sip_cards = {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 1e-3, "B_0_2": 2e-3}
    return {
        "galactic": ({}, {"types": ("GLON-TAN", "GLAT-TAN"), "center": (galactic.lon.deg, galactic.lat.deg)}),
        "b1950": ({}, {"center": (fk4.lon.deg, fk4.lat.deg + 0.002), "RADESYS": "FK4", "EQUINOX": 1950.0}),
        "wrap": ({"center": (0.002, 0)}, {"center": (359.998, 0)}),
        "swapped": ({}, {"types": ("DEC--TAN", "RA---TAN"), "center": (30, 150)}),
        "sip": ({}, {"types": ("RA---TAN-SIP", "DEC--TAN-SIP"), **sip_cards}),
        "all_sky": tuple(
            {"types": ("GLON-AIT", "GLAT-AIT"), "center": (lon, 0), "step": 12} for lon in (0, 90)
        ),
    }


@pytest.mark.parametrize("case", create_sky_cases())
def test_sky_mapping_matches_astropy(tmp_path, case):
    first, second = (create_header(**options) for options in create_sky_cases()[case])
    points = np.array([[12.0, 8], [20, 11]])
    expected = np.transpose(WCS(second).world_to_pixel(WCS(first).pixel_to_world(*points.T)))
    first_path, second_path = save_fits(tmp_path / "a.fits", first), save_fits(tmp_path / "b.fits", second)
    np.testing.assert_allclose(map_points(first_path, second_path, points), expected, atol=1e-3)
    assert find_mapping(second_path, second_path) is None


def test_equal_numbers_in_other_celestial_frames_are_rejected(tmp_path):
    path = save_fits(tmp_path / "a.fits", create_header())
    for name, options, cause in (
        ("galactic", {"types": ("GLON-TAN", "GLAT-TAN")}, "do not overlap"),
        ("b1950", {"RADESYS": "FK4", "EQUINOX": 1950.0}, "do not overlap"),
        ("solar", {"types": ("HPLN-TAN", "HPLT-TAN")}, "different world axes"),
    ):
        with pytest.raises(BrightcliError, match=cause):
            find_mapping(path, save_fits(tmp_path / f"{name}.fits", create_header(**options)))


def test_wcs_is_inherited_from_the_primary_header(tmp_path):
    extension = fits.ImageHDU(BAND[0], fits.Header({"INHERIT": True}))
    fits.HDUList([fits.PrimaryHDU(header=create_header(CRPIX1=12.5)), extension]).writeto(tmp_path / "b.fits")
    mapped = map_points(save_fits(tmp_path / "a.fits", create_header()), tmp_path / "b.fits")
    np.testing.assert_allclose(mapped, POINTS - [3, 0], atol=1e-6)


def test_invalid_wcs_is_ignored_with_a_warning(tmp_path):
    path = save_fits(tmp_path / "a.fits", create_header(types=("RA---XYZ", "DEC--TAN")))
    with formats.open_image(path) as image:
        assert image.georeference is None
        assert "WCS is invalid" in image.warnings[0]


def test_cubes_must_have_the_same_frequencies(tmp_path):
    def save_cube(name, frequency, step=1e6, unit="Hz", **cards):
        header = create_header(CTYPE3="FREQ", CRVAL3=frequency, CDELT3=step, CRPIX3=1, CUNIT3=unit, **cards)
        return save_fits(tmp_path / name, header, generate_noise((5, 20, 30)))

    path = save_cube("a.fits", 1.4e9)
    assert find_mapping(path, save_cube("b.fits", 1400, 1, "MHz")) is None
    mapped = map_points(path, save_cube("c.fits", 1.4e9, CRPIX1=12.5), np.array([[7.0, 3, 4]]))
    np.testing.assert_allclose(mapped, [[4, 3, 4]], atol=1e-6)
    with pytest.raises(BrightcliError, match="different FREQ coordinates"):
        find_mapping(path, save_cube("d.fits", 1.402e9))


@pytest.mark.parametrize(
    ("types", "expected_axes"), [(["TIME"], "TYX"), (["STOKES"], "CYX"), (["FREQ", "STOKES"], "CZYX")]
)
def test_axis_type_selects_the_axis(tmp_path, types, expected_axes):
    header = create_header(**{f"CTYPE{number}": name for number, name in enumerate(types, 3)})
    path = save_fits(tmp_path / "a.fits", header, generate_noise((4,) * len(types) + (20, 30)))
    with formats.open_image(path) as image:
        assert image.axes == expected_axes


@pytest.mark.parametrize("kind", ["image", "mask"])
def test_distortion_tables_are_applied_and_outputs_have_a_readable_wcs(tmp_path, kind):
    wcs = WCS(create_header())
    table = DistortionLookupTable(np.full((4, 4), 0.04, np.float32), (1, 1), (1, 1), (10, 10))
    wcs.cpdis1 = wcs.cpdis2 = wcs.det2im1 = wcs.det2im2 = table
    hdus = wcs.to_fits()
    hdus[0].data = BAND[0]
    hdus.writeto(tmp_path / "a.fits")
    name = tmp_path / "a.fits[0]"
    world = read_georeference(name).pixel_to_world(np.array([[0, 3, 7]]))
    assert world[0] == pytest.approx(np.array(wcs.pixel_to_world_values(7, 3)), abs=1e-8)
    with fits.open(write_image(tmp_path / "output.fits", name, kind)) as output:
        actual = np.array(WCS(output[0].header, output).pixel_to_world_values(7, 3))
    assert actual == pytest.approx(world[0], abs=2e-4)


def test_opposite_row_orders_are_flipped(tmp_path):
    paths = [
        save_fits(tmp_path / f"{order}.fits", fits.Header({"ROWORDER": order}))
        for order in ("TOP-DOWN", "BOTTOM-UP")
    ]
    np.testing.assert_array_equal(map_points(*paths), [[0, 19], [7, 16], [29, 0]])
    assert find_mapping(paths[1], save_fits(tmp_path / "unknown.fits", None)) is None


def test_nifti_mapping_converts_units(tmp_path):
    affine = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1) * [1, 2, 3], [-2, 1, 0])
    for name, matrix, unit in (("a", np.eye(4), "mm"), ("b", np.diag([1e3, 1e3, 1e3, 1]) @ affine, "micron")):
        image = nibabel.Nifti1Image(generate_noise((6, 5, 4)), matrix)
        image.header.set_xyzt_units(unit)
        image.to_filename(tmp_path / f"{name}.nii")
    np.testing.assert_allclose(
        find_mapping(tmp_path / "a.nii", tmp_path / "b.nii"), np.linalg.inv(affine), atol=1e-5
    )


def test_binned_image_maps_by_its_pixel_size(tmp_path):
    for name, step in (("a", 1), ("b", 2)):
        options = {"imagej": True, "resolution": (4 / step, 4 / step), "metadata": {"unit": "um"}}
        tifffile.imwrite(tmp_path / f"{name}.tif", BAND[0, ::step, ::step], **options)
    mapped = map_points(tmp_path / "b.tif", tmp_path / "a.tif", np.array([[0.0, 0], [14, 9]]))
    np.testing.assert_allclose(mapped, [[0.5, 0.5], [28.5, 18.5]])


@pytest.mark.parametrize(
    ("unit", "expected_meters"), [("in", 0.0254), ("inch", 0.0254), ("Mm", 1e6), ("mm", 1e-3)]
)
def test_ome_units_are_converted(tmp_path, unit, expected_meters):
    fields = {"PhysicalSizeX": 1, "PhysicalSizeY": 1, "PhysicalSizeXUnit": unit, "PhysicalSizeYUnit": unit}
    tifffile.imwrite(tmp_path / "a.ome.tif", BAND[0], metadata=fields)
    with formats.open_image(tmp_path / "a.ome.tif") as image:
        assert image.spacing.convert_unit("m").x == pytest.approx(expected_meters)
