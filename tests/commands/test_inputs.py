"""Masks, exclusions, rendered images and a single BEFORE for a series."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import brightcli as api
from brightcli.blocks import ArraySource, Box
from brightcli.commands.exclusion import ExclusionRule
from brightcli.commands.rendered import extend_pair
from tests.support.cli import generate_pair, read_report, write_pair_directories

ROWS, COLUMNS = np.indices((64, 80))
GDAL_NODATA_TAG = 42113


def write_overlay(path, data, nodata=None):
    tifffile.imwrite(path, data, extratags=[] if nodata is None else [(GDAL_NODATA_TAG, "s", 0, str(nodata))])


def read_valid_mask(brightcli, options):
    assert brightcli(f"subtract a.tif b.tif -o map.tif {options}").status == 0
    return np.isfinite(tifffile.imread("map.tif"))


def test_masks_and_exclusions_are_intersected(brightcli):
    write_overlay("top.tif", np.where(ROWS < 50, 0.25, -3e-8))
    write_overlay("left.tif", np.where(COLUMNS < 70, 1, 255).astype(np.uint8), nodata=255)
    write_overlay("cloud.tif", np.where(ROWS < 5, 1, 5e-16))
    write_overlay("classes.tif", COLUMNS.astype(np.uint8))
    options = "--mask top.tif --mask left.tif --exclude cloud.tif --exclude classes.tif:values=1,3-4"
    expected_mask = (ROWS >= 5) & (ROWS < 50) & (COLUMNS < 70) & ~np.isin(COLUMNS, [1, 3, 4])
    assert np.array_equal(read_valid_mask(brightcli, options), expected_mask)
    for mode in ("a.tif b.tif", "--joint a.tif b.tif"):
        assert brightcli(f"normalize {mode} -o out --report r.json --overwrite {options}").status == 0
        assert read_report("r")["coefficients"][0]["pixels"] == expected_mask.sum()


@pytest.mark.parametrize("scale", [1, 1e-20])
def test_roundoff_in_an_array_mask_is_zero(scale):
    result = api.subtract(*generate_pair(), mask=np.where(ROWS < 50, 1, 5e-16) * scale)
    assert np.array_equal(np.isfinite(result.map), ROWS < 50)


@pytest.mark.parametrize(
    ("nodata", "rule", "excluded_values"),
    [
        (0, "", [1, 8]),
        (0, ":bits=3", [8]),
        (0, ":values=0", [0]),
        (1, ":bits=3", [1, 8]),
        (1, ":values=5", [1]),
    ],
)
def test_nodata_of_a_quality_band_is_excluded_unless_it_is_zero(brightcli, nodata, rule, excluded_values):
    quality = np.select([ROWS < 5, ROWS < 10], [1, 8], 0) if rule != ":values=0" else (ROWS > 5) * 4
    write_overlay("quality.tif", quality.astype(np.uint16), nodata)
    valid_mask = read_valid_mask(brightcli, f"--exclude quality.tif{rule}")
    assert np.array_equal(valid_mask, ~np.isin(quality, excluded_values))


def test_transparent_pixels_of_an_exclusion_are_kept(brightcli):
    layer = np.full((64, 80, 4), 255, np.uint8)
    layer[10:, :, 3] = 0
    Image.fromarray(layer).save("layer.png")
    assert np.array_equal(read_valid_mask(brightcli, "--exclude layer.png"), ROWS >= 10)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.float32])
def test_rules_agree_with_python_integers(dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(0 if np.dtype(dtype).kind == "u" else -128, 128, 500).tolist()
    source = ArraySource(np.array(values, dtype).reshape(1, 1, 1, -1))
    predicates = {
        "bits=0,6-7": lambda value: value & 0b11000001,
        "values=-9--2,7,99-999": lambda value: -9 <= value <= -2 or value == 7 or value >= 99,
    }
    for text, is_excluded in predicates.items():
        mask = ExclusionRule.parse(text).create_mask(source, has_alpha=False)
        inside = mask.read(Box.from_shape(source.spatial_shape)).data
        assert inside.ravel().tolist() == [not is_excluded(value) for value in values]


@pytest.mark.parametrize(
    ("option", "expected_text"),
    [
        ("--exclude a.tif:bit=3", "bits=3,4"),
        ("--exclude a.tif:bits=", "bits=3,4"),
        ("--exclude a.tif:values=9-3", "bits=3,4"),
        ("--exclude a.tif:bits=16", "no bit 16"),
        ("--exclude blurred.tif:values=1", "fractional"),
        ("--mask a.tif:bits=3", "only --exclude"),
        ("--exclude b.tif:bits=3 --labels b.tif", "replace the input"),
    ],
)
def test_invalid_exclusion_is_rejected(brightcli, option, expected_text):
    write_overlay("blurred.tif", ROWS / 7)
    status, _, err = brightcli(f"detect a.tif b.tif -o m.tif {option}")
    assert (status, expected_text in err) == (2, True)


def test_exclusion_rule_applies_to_a_directory_and_in_a_manifest(brightcli):
    write_pair_directories({"x": 0})
    Path("quality").mkdir()
    write_overlay("quality/x.tif", ROWS.astype(np.uint8))
    Path("l.csv").write_text('before,after,exclude2\na.tif,after/x.tif,"quality/x.tif:values=0,2"\n')
    for inputs in ("before after --exclude quality:values=0,2", "--pairs l.csv"):
        assert brightcli(f"detect {inputs} -o out --update").status == 0
        assert read_report("out/x.tif")["valid_pixels"] == 62 * 80


def test_single_before_is_compared_with_each_time_point(brightcli):
    series = np.stack([generate_pair(seed, side)[1] for seed, side in ((1, 0), (2, 8))])
    tifffile.imwrite("series.tif", series, imagej=True, metadata={"axes": "TYX"})
    assert brightcli("detect a.tif series.tif -o out --summary s.html").status == 0
    unchanged_mask, changed_mask = tifffile.imread("out/series.tif")
    assert (unchanged_mask.any(), changed_mask[20:28, 30:38].all()) == (False, True)


def render_page(height, width):
    page = np.full((height, width, 3), 255, np.uint8)
    page[:20, :90], page[30:50, 10:60] = (40, 50, 70), (20, 100, 190)
    return page


@pytest.mark.parametrize("after_shape", [(120, 100), (90, 100), (90, 110)])
def test_page_of_another_size_fails_any_gate_and_outputs_cover_both(brightcli, after_shape):
    Image.fromarray(render_page(100, 100)).save("before.png")
    Image.fromarray(render_page(*after_shape)).save("after.png")
    rows, columns = np.indices(np.maximum(after_shape, 100))
    Image.fromarray(np.uint8(columns[:100, :100] >= 5)).save("mask.png")
    options = "--fail-above 0.9 --mask mask.png --map map.png --figure f.png --summary s.html"
    status, _, err = brightcli(f"detect before.png after.png -o out {options}")
    assert (status, "size changed from 100 x 100" in err) == (1, True)
    is_in_before, is_in_after = (
        (rows < 100) & (columns < 100),
        (rows < after_shape[0]) & (columns < after_shape[1]),
    )
    expected_mask = (is_in_before != is_in_after) & ~(is_in_before & (columns < 5))
    assert np.array_equal(np.asarray(Image.open("out/after.png")) > 0, expected_mask)


def test_noisy_images_of_different_sizes_are_rejected(brightcli):
    noise = np.random.default_rng(0).integers(0, 256, (2, 64, 80), np.uint8)
    Image.fromarray(noise[0]).save("before.png")
    Image.fromarray(noise[1, :60]).save("after.png")
    assert "shapes differ" in brightcli("detect before.png after.png -o m.png").err


def test_extended_images_differ_exactly_where_one_is_missing_in_any_box():
    rng = np.random.default_rng(0)
    scene = rng.integers(0, 256, (3, 1, 9, 9), np.uint8)
    sources = extend_pair(ArraySource(scene[..., :5, :]), ArraySource(scene[..., :6]), (1, 9, 9))
    rows, columns = np.indices((9, 9))
    for box in Box.from_shape((1, 9, 9)).split((1, 2, 4)):
        before, after = (source.read(box) for source in sources)
        is_in_before, is_in_after = (rows < 5)[box.slices[-2:]], (columns < 6)[box.slices[-2:]]
        valid = np.logical_and(before.valid, after.valid)[0, 0]
        difference = np.abs(before.data.astype(int) - after.data).min(axis=(0, 1))
        assert np.array_equal(valid, is_in_before | is_in_after)
        assert np.array_equal(valid & (difference >= 128), is_in_before != is_in_after)


def test_change_of_alpha_alone_is_flagged(brightcli):
    before = np.dstack([render_page(100, 100), np.full((100, 100), 255, np.uint8)])
    after = before.copy()
    after[70:85, 20:40, 3] = 0
    Image.fromarray(before).save("before.png")
    Image.fromarray(after).save("after.png")
    assert brightcli("detect before.png after.png -o m.png --fail-regions 0 --figure f.png").status == 1
    assert np.array_equal(np.asarray(Image.open("m.png")) > 0, after[..., 3] == 0)
    assert brightcli("subtract before.png after.png -o map.tif --per-channel").status == 0
