"""subtract, fuse, threshold and detect: masks, regions, units and gates, against ground truth."""

import csv
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from skimage.io import imread

from tests.support.cli import generate_pair, read_report
from tests.support.scenes import generate_scene


def create_map(shape=(64, 80)):
    """Return a uniform map with a 4 x 6 region at y 10, x 20 and a 2 x 2 one at y 40, x 50."""
    values = np.random.default_rng(1).uniform(0.002, 1, shape).astype(np.float32)
    values[..., 10:14, 20:26] = 1e-9
    values[..., 40:42, 50:52] = 1e-7
    return values


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_regions_have_physical_units_and_world_coordinates(brightcli):
    grid = rasterio.Affine(10, 0, 500_000, 0, -20, 4_000_000)
    with rasterio.open("p.tif", "w", "GTiff", 80, 64, 1, "EPSG:32633", grid, "float32") as file:
        file.write(create_map(), 1)
    _, out, _ = brightcli("threshold p.tif -o m.tif --level 1e-5 --regions r.csv --labels l.tif")
    assert out.startswith("5,600 m2 flagged in 2 regions")
    report = read_report("m.tif")
    assert (report["pixel_size"], report["unit"], report["flagged_volume"]) == ([10, 20], "m", 5600)
    first = report["regions"][0]
    assert (first["centroid"], first["bbox"]) == ({"y": 11.5, "x": 22.5}, {"y": [10, 14], "x": [20, 26]})
    assert (first["world"]["x"], first["world"]["y"]) == rasterio.transform.xy(grid, 11.5, 22.5)
    assert [(row["label"], row["volume"], row["world_x"]) for row in read_csv_rows("r.csv")] == [
        ("1", "4800", "500230"),
        ("2", "800", "500510"),
    ]
    with rasterio.open("m.tif") as mask:
        assert mask.transform == grid
        assert np.array_equal(mask.read(1), (create_map() < 1e-5) * 255)
    assert np.bincount(tifffile.imread("l.tif").ravel())[1:].tolist() == [24, 4]


def test_volume_requires_three_pixel_sizes(brightcli):
    tifffile.imwrite("p.tif", create_map((5, 64, 80)), imagej=True, metadata={"axes": "ZYX"})
    assert "X,Y,Z" in brightcli("threshold p.tif -o m.tif --pixel-size 1,1mm").err
    brightcli("threshold p.tif -o m.tif --level 1e-5 --pixel-size 0.5,0.5,3mm")
    report = read_report("m.tif")
    assert (report["flagged_volume"], report["volume_unit"]) == (5 * 28 * 0.75, "mm3")
    assert report["regions"][0]["bbox"]["z"] == [0, 5]


def test_report_lists_100_regions_and_table_lists_all(brightcli):
    values = create_map()
    values[50::2, ::2] = 1e-9
    tifffile.imwrite("p.tif", values)
    brightcli("threshold p.tif -o m.tif --level 1e-5 --regions r.csv")
    report = read_report("m.tif")
    assert (report["region_count"], len(report["regions"]), len(read_csv_rows("r.csv"))) == (282, 100, 282)


def test_empty_region_table_has_header(brightcli):
    tifffile.imwrite("p.tif", create_map())
    assert brightcli("threshold p.tif -o m.tif --level 1e-12 --regions r.csv").status == 0
    assert Path("r.csv").read_text().count("\n") == 1


@pytest.mark.parametrize(
    ("gate", "status"),
    [
        ("--fail-regions 2", 0),
        ("--fail-regions 1", 1),
        (f"--fail-above {28 / 5120}", 0),
        ("--fail-above 0.005", 1),
    ],
)
def test_gate_fails_only_above_its_limit_and_still_writes_the_mask(brightcli, gate, status):
    tifffile.imwrite("p.tif", create_map())
    Path("ok").touch()
    assert brightcli(f"threshold p.tif -o m.tif --level 1e-5 --stamp ok {gate}").status == status
    assert Path("ok").exists() == read_report("m.tif")["passed"] == (status == 0)
    assert np.count_nonzero(tifffile.imread("m.tif")) == 28


def test_error_removes_stamp(brightcli):
    Path("ok").touch()
    assert brightcli("detect a.tif missing.tif -o m.tif --fail-regions 0 --stamp ok").status == 2
    assert not Path("ok").exists()


def test_time_points_are_processed_independently(brightcli):
    frames = [generate_pair(0, 0), generate_pair(1, 6), generate_pair(2, 10)]
    for name, stack in zip(("as.tif", "bs.tif"), zip(*frames, strict=True), strict=True):
        tifffile.imwrite(name, np.stack(stack), photometric="minisblack")
    for name, image in zip(("a.tif", "b.tif"), frames[1], strict=True):
        tifffile.imwrite(name, image)
    for command in ("subtract", "detect"):
        options = "--regions r.csv --labels l.tif --map p.tif" * (command == "detect")
        assert brightcli(f"{command} as.tif bs.tif -o all.tif --axes TYX {options}").status == 0
        brightcli(f"{command} a.tif b.tif -o one.tif")
        assert np.array_equal(tifffile.imread("all.tif")[1], tifffile.imread("one.tif"))
        assert read_report("all.tif")["valid_pixels"] == 3 * 5120
    report = read_report("all.tif")
    counts = np.count_nonzero(tifffile.imread("all.tif"), axis=(1, 2)).tolist()
    assert [frame["flagged_pixels"] for frame in report["frames"]] == counts
    assert (report["flagged_pixels"], report["regions"][0]["frame"]) == (sum(counts), 2)
    assert {row["frame"] for row in read_csv_rows("r.csv")} == {"1", "2"}


def test_reported_cdf_matches_the_written_map(brightcli):
    mask = np.ones((64, 80), np.uint8)
    mask[:, :10] = 0
    tifffile.imwrite("mask.tif", mask)
    brightcli("subtract a.tif b.tif -o p.tif --mask mask.tif --nodata 1")
    brightcli("fuse p.tif -o f.tif")
    for name in ("p.tif", "f.tif"):
        values, report = tifffile.imread(name), read_report(name)
        assert np.array_equal(np.isnan(values), mask == 0)
        assert report["flatness"]["0.01"] == pytest.approx(np.mean(values[:, 10:] <= 0.01))
    assert report["settings"]["window"] == "cross"


def test_fuse_preserves_basic_provenance(brightcli):
    brightcli("subtract a.tif b.tif -o p.tif --paper")
    brightcli("fuse p.tif -o f.tif")
    assert "--level" in brightcli("threshold f.tif -o m.tif").err
    assert brightcli("threshold f.tif -o m.tif --level 0.01").status == 0
    assert read_report("m.tif")["changed_pixels"] is None


@pytest.mark.parametrize("command", ["subtract", "detect"])
def test_figure_shows_the_most_changed_frame(brightcli, command):
    frames = [generate_pair(0, 0), generate_pair(1, 12), generate_pair(2, 4)]

    def render_figure(selected_frames):
        for name, stack in zip(("a.tif", "b.tif"), zip(*selected_frames, strict=True), strict=True):
            tifffile.imwrite(name, np.stack(stack), imagej=True, metadata={"axes": "TYX"})
        assert brightcli(f"{command} a.tif b.tif -o m.tif --figure f.png").status == 0
        return imread("f.png")

    series_figure = render_figure(frames)
    assert np.array_equal(series_figure, render_figure(frames[1:2]))
    assert not np.array_equal(series_figure, render_figure(frames[2:]))


@pytest.mark.parametrize(
    ("line", "map_path", "unrelated_index"),
    [
        ("subtract a.tif series.tif --difference d.tif -o", "p.tif", 0),
        ("subtract a.tif series.tif --difference d.tif -o", "p.tif", 2),
        ("subtract a.tif series.tif -o", "p.nii.gz", 1),
        ("detect a.tif series.tif -o m.tif --regions r.csv --map", "p.fits", 2),
        ("subtract a.tif series.tif -o", "p.tif", None),
    ],
)
def test_unrelated_frame_of_a_stored_map_fails_gate(brightcli, line, map_path, unrelated_index):
    rng = np.random.default_rng(0)
    scene, other_scene = (generate_scene(rng, 192, 1)[0] for _ in range(2))
    frames = np.array([other_scene if index == unrelated_index else scene for index in range(3)])
    tifffile.imwrite("a.tif", rng.normal(scene, 10).astype("f4"))
    tifffile.imwrite("series.tif", rng.normal(frames, 10).astype("f4"), imagej=True, metadata={"axes": "TYX"})
    assert brightcli(f"{line} {map_path}").status == 0
    assert brightcli(f"fuse {map_path} -o f.tif").status == 0
    expected_count = int(unrelated_index is not None)
    for path in (map_path, "f.tif"):
        assert brightcli(f"threshold {path} -o t.tif --level 1e-9 --fail-above 0.99").status == expected_count
        report = read_report("t.tif")
        assert [frame["valid_pixels"] for frame in report["frames"]] == [192**2] * 3
        assert sum("same scene" in warning for warning in report["warnings"]) == expected_count


@pytest.mark.parametrize(("path", "has_warning"), [("r.CSV", False), ("r.shp", True), ("r.json", True)])
def test_regions_suffix_of_another_format_gets_a_warning(brightcli, path, has_warning):
    status, _, err = brightcli(f"detect a.tif b.tif -o m.tif --regions {path}")
    assert (status, f"{path}: written as CSV" in err, len(read_csv_rows(path))) == (0, has_warning, 1)
