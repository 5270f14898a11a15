"""Registration, inputs on other grids, and polygons."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio import Affine
from rasterio.features import rasterize
from rasterio.warp import transform_geom
from scipy import ndimage

import brightcli as api
from brightcli.blocks import ArraySource, Box
from brightcli.spatial.polygons import trace_polygons
from tests.support.cli import read_report

CRS = "EPSG:32633"
GRID = Affine(30, 0, 5e5, 0, -30, 6e6)
SCENE = 3000 + 3000 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(180, 180)), 1.5)
SQUARE = np.pad(np.ones((18, 18), bool), [(60, 102), (90, 72)])


def add_noise(image, seed):
    return np.float32(image + np.random.default_rng(seed).normal(0, 10, image.shape))


def write_raster(path, data, transform=GRID, crs=CRS):
    height, width = data.shape
    with rasterio.open(path, "w", None, width, height, 1, crs, transform, data.dtype) as dataset:
        dataset.write(data, 1)


def average_cells(image, side):
    return image.reshape(len(image) // side, side, -1, side).mean(axis=(1, 3))


def assert_square_is_flagged(mask, tolerance=3):
    assert mask[SQUARE].mean() > 0.9
    assert not mask[~ndimage.binary_dilation(SQUARE, np.ones((3, 3)), tolerance)].any()


def test_rotated_image_of_another_size_is_registered_by_default(brightcli):
    after = ndimage.rotate(SCENE + 2000 * SQUARE, 1, reshape=False, mode="reflect")[:-3]
    tifffile.imwrite("before.tif", add_noise(SCENE, 1))
    tifffile.imwrite("after.tif", add_noise(after, 2))
    assert brightcli("detect before.tif after.tif -o out --summary s.html --figure f.png").status == 0
    assert_square_is_flagged(tifffile.imread("out/after.tif") > 0)
    report = read_report("out/after.tif")
    assert report["transform"]["kind"] == "rigid"
    assert report["transform"]["matrix"][0][1] == pytest.approx(np.sin(np.radians(1)), abs=0.001)
    assert report["compared_fraction"] == report["valid_pixels"] / SCENE.size < 1
    assert "skipped" in brightcli("detect before.tif after.tif -o out --figure f.png --update --json").out
    assert "shapes differ" in brightcli("detect before.tif after.tif -o m.tif --no-align").err


@pytest.mark.parametrize(
    ("options", "is_registered"),
    [({}, True), ({"align": False}, False), ({"paper": True}, False), ({"paper": True, "align": True}, True)],
)
def test_registration_is_the_default_except_for_the_published_algorithm(options, is_registered):
    result = api.subtract(add_noise(SCENE, 1), add_noise(np.roll(SCENE, 3, axis=1), 2), **options)
    assert result.shift == ({"y": 0, "x": -3} if is_registered else None)


def test_moved_screenshot_fails_a_gate_unless_alignment_is_requested(brightcli):
    page = np.kron(np.random.default_rng(0).integers(0, 256, (20, 20), np.uint8), np.ones((8, 8), np.uint8))
    Image.fromarray(page).save("before.png")
    Image.fromarray(np.roll(page, 3, axis=0)).save("after.png")
    line = "detect before.png after.png -o m.png --fail-regions 0"
    assert (brightcli(line).status, brightcli(f"{line} --align").status) == (1, 0)


def test_gate_fails_if_much_of_before_has_no_counterpart(brightcli):
    write_raster("before.tif", add_noise(SCENE, 1))
    write_raster("after.tif", add_noise(SCENE, 2)[:, 90:], GRID @ Affine.translation(90, 0))
    write_raster("area.tif", np.ones((10, 10), np.uint8), GRID @ Affine(9, 0, 90, 0, 9, 0))
    line = "detect before.tif after.tif -o m.tif --fail-regions 0"
    assert (brightcli(line).status, read_report("m.tif")["compared_fraction"]) == (1, 0.5)
    assert (brightcli(f"{line} --mask area.tif").status, read_report("m.tif")["valid_pixels"]) == (0, 8100)


def test_exclusion_excludes_nothing_beyond_its_extent(brightcli):
    write_raster("before.tif", add_noise(SCENE, 1))
    write_raster("after.tif", add_noise(SCENE, 2))
    write_raster("quality.tif", np.uint8([[8, 4], [4, 4]]), GRID @ Affine.scale(10))
    assert brightcli("detect before.tif after.tif -o m.tif --exclude quality.tif:bits=3").status == 0
    assert read_report("m.tif")["valid_pixels"] == SCENE.size - 100


def test_lower_resolution_is_not_a_change(brightcli):
    write_raster("before.tif", add_noise(SCENE, 1))
    write_raster("after.tif", add_noise(average_cells(SCENE + 600 * SQUARE, 3), 2), GRID @ Affine.scale(3))
    assert brightcli("detect before.tif after.tif -o m.tif").status == 0
    assert_square_is_flagged(tifffile.imread("m.tif") > 0, tolerance=6)


def test_series_lies_on_the_grid_of_a_single_before(brightcli):
    volume, affine = SCENE.reshape(60, 60, 9), np.eye(4)
    nibabel.Nifti1Image(add_noise(volume, 1), affine).to_filename("before.nii")
    series = np.stack([add_noise(volume, seed)[2:] for seed in (2, 3)], axis=-1)
    nibabel.Nifti1Image(series, affine + 2 * np.eye(4, k=3)).to_filename("series.nii")
    assert brightcli("detect before.nii series.nii -o m.nii --map p.tif").status == 0
    mask = nibabel.load("m.nii")
    assert (mask.shape, mask.affine.tolist()) == ((60, 60, 9, 2), affine.tolist())
    assert tifffile.imread("p.tif").shape == (2, 9, 60, 60)
    assert (
        "cannot store a volume" in brightcli("detect before.nii series.nii -o m.nii --regions r.geojson").err
    )


def test_maps_on_different_grids_fuse_to_uniform_p_values(brightcli):
    p_values = np.random.default_rng(0).uniform(1e-9, 1, (2, 180, 180)).astype(np.float32)
    write_raster("first.tif", p_values[0])
    write_raster("second.tif", p_values[1], GRID @ Affine(1.5, 0, -0.3, 0, 1.5, -0.3))
    assert brightcli("fuse first.tif second.tif -o f.tif --paper").status == 0
    assert read_report("f.tif")["flatness"]["0.05"] == pytest.approx(0.05, abs=0.008)


def test_gain_is_unbiased_by_a_coarser_reference(brightcli):
    write_raster("image.tif", np.float32(SCENE))
    write_raster("reference.tif", np.float32(average_cells(2 * SCENE, 6)), GRID @ Affine.scale(6))
    for option in ("", "--local 5"):
        assert brightcli(f"normalize reference.tif image.tif -o n.tif {option}").status == 0
        assert np.allclose(tifffile.imread("n.tif"), 2 * SCENE, rtol=0.01)
    assert "overlapping tiles" in brightcli("normalize --joint reference.tif image.tif -o out").err


def test_alignment_of_a_reference_affects_only_the_fit():
    result = api.normalize(np.roll(2 * SCENE, 5, axis=1), SCENE, align=True)
    assert np.allclose(result.image, 2 * SCENE)
    assert result.transform.matrix[0] == [1, 0, -5]


@pytest.mark.parametrize("is_georeferenced", [False, True])
def test_polygons_rasterize_to_the_labels(brightcli, is_georeferenced):
    p_values = np.where(np.random.default_rng(0).random((40, 50)) < 0.45, 1e-9, 0.5).astype(np.float32)
    p_values[:12, :12], p_values[4:6, 4:6] = 1e-9, 0.5
    (write_raster if is_georeferenced else tifffile.imwrite)("p.tif", p_values)
    assert brightcli("threshold p.tif --level 0.01 --labels l.tif --regions r.geojson").status == 0
    features = json.loads(Path("r.geojson").read_text())["features"]
    shapes = [(feature["geometry"], feature["properties"]["label"]) for feature in features]
    for index, ring in enumerate(max(shapes[0][0]["coordinates"], key=len)):
        x, y = np.subtract(ring, ring[0]).T
        assert (x[:-1] @ y[1:] > x[1:] @ y[:-1]) == (index == 0)
        assert len(set(map(tuple, ring))) == len(ring) - 1
    if is_georeferenced:
        shapes = [(transform_geom("EPSG:4326", CRS, geometry), label) for geometry, label in shapes]
    labels = rasterize(shapes, p_values.shape, transform=GRID if is_georeferenced else Affine.identity())
    assert np.array_equal(labels, tifffile.imread("l.tif"))


def test_large_region_is_traced_like_a_small_one():
    labels = ArraySource(np.random.default_rng(0).integers(0, 2, (1, 1, 30, 30), np.uint8))
    box = Box((0, 2, 3), (1, 30, 28))
    expected, actual = (trace_polygons(labels, 1, box, pixel_count) for pixel_count in (1000, 100))
    assert [np.concatenate(rings).tolist() for rings in actual] == [
        np.concatenate(rings).tolist() for rings in expected
    ]
