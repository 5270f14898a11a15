"""Comparisons that are inconclusive never pass a gate."""

import numpy as np
import pytest
import tifffile

from tests.support.changes import generate_arrays
from tests.support.cli import generate_pair, read_report


def write_series(path, frames):
    tifffile.imwrite(path, np.stack(frames), imagej=True, metadata={"axes": "TYX"})


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_unrelated_images_fail_gate(brightcli, seed):
    tifffile.imwrite("a.tif", generate_arrays(seed=0, side=192)[0])
    tifffile.imwrite("b.tif", generate_arrays(seed=seed, side=192)[0])
    assert brightcli("detect a.tif b.tif -o m.tif --fail-above 0.99").status == 1
    assert "same scene" in read_report("m.tif")["verdict"]
    assert brightcli("subtract a.tif b.tif -o p.tif").status == 0
    assert brightcli("fuse p.tif -o f.tif").status == 0
    assert brightcli("threshold f.tif -o t.tif --fail-above 0.99").status == 1


def test_single_before_is_compared_with_each_frame(brightcli):
    write_series("series.tif", [generate_pair(seed, side)[1] for seed, side in enumerate([8, 0, 12], 1)])
    assert brightcli("detect a.tif series.tif -o m.tif --fail-above 0.5").status == 0
    counts = [frame["flagged_pixels"] for frame in read_report("m.tif")["frames"]]
    assert counts == pytest.approx([64, 0, 144], rel=0.1)


@pytest.mark.parametrize("blank_index", [0, 1])
def test_blank_frame_is_skipped_and_fails_gate(brightcli, blank_index):
    frames = [generate_pair(seed)[1] for seed in (1, 2)]
    frames[blank_index][:] = 0
    write_series("series.tif", frames)
    assert brightcli("detect a.tif series.tif -o m.tif --fail-above 0.5").status == 1
    report = read_report("m.tif")
    assert f"frame {blank_index}" in report["verdict"]
    assert report["frames"][blank_index]["valid_pixels"] == 0
    assert report["frames"][1 - blank_index]["flagged_pixels"] == pytest.approx(64, rel=0.1)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_small_change_fails_gate_in_any_map_format(brightcli, suffix):
    before, after, _ = generate_arrays("float")
    after[100:102, 100:102] += 0.5
    tifffile.imwrite("a.tif", before)
    tifffile.imwrite("b.tif", after)
    assert brightcli(f"subtract a.tif b.tif -o p.{suffix}").status == 0
    assert brightcli(f"threshold p.{suffix} -o m.tif --fail-regions 0").status == 1
