"""The `volumes` table, the volume interval and their presentation, against counts made with NumPy."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile

from brightcli.reports.formatters.masks import MaskFormatter
from brightcli.reports.masks import MaskResults
from brightcli.reports.serialization import read_report as load_report
from tests.support.cli import parse_strict_json, read_directory_tree, read_report


def write_map(shape=(64, 80), seed=0):
    p_values = (1 - np.random.default_rng(seed).random(shape)).astype(np.float32)
    p_values[..., 20:30, 30:40] = 1e-6
    p_values[..., 0, :5] = np.nan
    p_values[..., 1, :5] = 0.01  # equal to a level, which is inclusive
    tifffile.imwrite("p.tif", p_values, imagej=True, metadata={"axes": "TYX"[-len(shape) :]})
    return p_values


def compute_expected_row(p_values, level, pixel_volume=1):
    flagged_count, valid_count = np.count_nonzero(p_values <= level), np.isfinite(p_values).sum()
    excess = (flagged_count - level * valid_count) / (1 - level)
    return pytest.approx(
        {
            "level": level,
            "flagged_pixels": flagged_count,
            "flagged_volume": flagged_count * pixel_volume,
            "expected_false_pixels": flagged_count - excess,
            "excess_pixels": excess,
            "excess_volume": excess * pixel_volume,
        }
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [(64, 80), (3, 64, 80)])
def test_table_is_exact_within_mask_and_over_frames(brightcli, shape, seed):
    p_values, mask = write_map(shape, seed), np.indices((64, 80))[1] < 35
    tifffile.imwrite("mask.tif", mask.astype(np.uint8))
    files = read_directory_tree()
    options = "--level 0.01 --level 0.5 --level 1e-7 --level 0.01 --mask mask.tif --pixel-size 2,3mm"
    report = parse_strict_json(brightcli(f"threshold p.tif {options} --json").out)
    levels = 0.01, 0.5, 1e-7
    assert report["volumes"] == [compute_expected_row(p_values[..., mask], level, 6) for level in levels]
    for record in (report, *report["frames"]):
        assert record["changed_volume_interval"] == [6 * bound for bound in record["changed_pixels_interval"]]
    assert read_directory_tree() == files


@pytest.mark.parametrize("options", ["", "--min-size 20", "--level 0.01", "--level 0.01 --min-width 3"])
def test_single_row_has_the_level_of_the_mask_and_precedes_region_removal(brightcli, options):
    p_values = write_map()
    report = parse_strict_json(brightcli(f"threshold p.tif {options} --json").out)
    assert report["volumes"] == [compute_expected_row(p_values, report["level"])]


def test_first_level_makes_the_mask_and_each_level_is_summarized(brightcli):
    p_values = write_map()
    output = brightcli("threshold p.tif --level 0.001 --level 0.1 -o m.tif --summary s.csv").out
    assert np.array_equal(tifffile.imread("m.tif") > 0, p_values <= 0.001)
    report = read_report("m.tif")
    (cells,) = csv.DictReader(Path("s.csv").read_text(encoding="utf-8-sig").splitlines())
    interval = [float(cells[f"changed_volume_{bound}"]) for bound in ("low", "high")]
    assert interval == report["changed_volume_interval"]
    for row in report["volumes"]:
        assert float(cells[f"excess_volume_{row['level']}"]) == row["excess_volume"]
        assert f"{row['flagged_pixels']} px, of which" in output


def test_report_without_the_keys_added_since_0_1_0_loads(brightcli):
    write_map()
    brightcli("threshold p.tif -o m.tif")
    document = read_report("m.tif")
    for record in (document, *document["frames"]):
        del record["volumes"], record["changed_volume_interval"]
    Path("old.json").write_text(json.dumps(document))
    results = load_report(Path("old.json"), MaskResults).results
    assert MaskFormatter(results).format_table_row()["flagged_pixels"] == document["flagged_pixels"]


@pytest.mark.parametrize(
    ("flagged_count", "estimate", "interval", "expected_headline", "expected_text"),
    [
        (0, 400, (300, 500), "An estimated 400 px changed", "too faint or small"),
        (0, 40, (0, 90), "Nothing flagged", "consistent with none (95%: 0 to 90 px)"),
        (0, None, None, "Nothing flagged", "does not mean 0"),
        (100, 40, (0, 90), "100 px flagged", "too uncertain"),
        (100, 40, (30, 50), "100 px flagged", "false positives"),
    ],
)
def test_summary_explains_disagreement_of_mask_and_estimate(
    brightcli, flagged_count, estimate, interval, expected_headline, expected_text
):
    write_map()
    brightcli("threshold p.tif -o m.tif")
    results = load_report(Path("m.tif.json"), MaskResults).results
    total = replace(
        results.total,
        flagged_pixels=flagged_count,
        flagged_volume=flagged_count,
        changed_volume=estimate,
        changed_volume_interval=interval,
    )
    headline, rows = MaskFormatter(replace(results, total=total)).format_summary()
    assert headline.startswith(expected_headline)
    assert expected_text in dict(rows)["estimated change"]


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("detect a.tif b.tif --level 0.01 --level 1", "--level"),
        ("detect a.tif b.tif --level 0.01 --level nan", "--level"),
        ("detect a.tif b.tif --min-change -1", "--min-change"),
        ("detect a.tif b.tif --min-change nan", "--min-change"),
        ("subtract a.tif b.tif --min-change inf", "--min-change"),
        ("subtract a.tif b.tif --min-change 2 --paper", "--paper"),
    ],
)
def test_invalid_option_is_rejected(brightcli, line, option):
    result = brightcli(f"{line} -o m.tif")
    assert result.status == 2
    assert option in result.err
