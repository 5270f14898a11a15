"""Batches from directories and manifests: planning, --update, summaries and worker failures."""

import csv
import os
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import tifffile
from skimage.io import imsave

from tests.support.cli import (
    create_signal_prelude,
    generate_pair,
    parse_strict_json,
    read_directory_tree,
    run_in_subprocess,
    write_pair_directories,
)


def parse_statuses(result):
    return {line["name"]: line["status"] for line in map(parse_strict_json, result.out.splitlines())}


def test_directories_pair_by_name_in_natural_order(brightcli):
    write_pair_directories({"s10": 4, "s2": 8, "s1": 0, "unpaired": 0})
    os.rename("after/s2.tif", "after/s2.ome.TIF")
    os.remove("after/unpaired.tif")
    for non_image_path in ("after/._s1.tif", "after/s1.tif.json", "after/Thumbs.db"):
        Path(non_image_path).write_text("no image")
    result = brightcli("subtract before after -o out/maps --json --format tif")
    assert result.status == 2
    assert [*parse_statuses(result).items()] == [
        ("s1", "done"),
        ("s2", "done"),
        ("s10", "done"),
        ("unpaired", "failed"),
    ]
    assert "before/unpaired.tif: unpaired" in result.err
    brightcli("subtract before/s10.tif after/s10.tif -o single.tif")
    assert Path("single.tif").read_bytes() == Path("out/maps/s10.tif").read_bytes()


def test_pipeline_runs_on_directories(brightcli):
    write_pair_directories({"x": 0, "y": 8})
    Path("masks").mkdir()
    for name, rows in (("x", 60), ("y", 50)):
        tifffile.imwrite(f"masks/{name}.tif", np.indices((64, 80))[0] < rows)
    assert brightcli("normalize a.tif after -o normalized").status == 0
    assert brightcli("subtract a.tif normalized/x.tif normalized/y.tif -o maps --mask masks").status == 0
    assert brightcli("fuse maps -o fused").status == 0
    result = brightcli("threshold fused -o detected --format png --regions tables/{name}.csv --json")
    assert [parse_strict_json(line)["valid_pixels"] for line in result.out.splitlines()] == [60 * 80, 50 * 80]
    assert sorted(os.listdir("detected")) == ["x.png", "x.png.json", "y.png", "y.png.json"]
    assert sorted(os.listdir("tables")) == ["x.csv", "y.csv"]


def test_normalize_batch_selects_a_format_for_the_dtype_and_tabulates_gains(brightcli):
    reference = tifffile.imread("a.tif")
    Path("in").mkdir()
    tifffile.imwrite("in/1.tif", reference * 2)
    imsave("in/2.png", np.rint(reference / 16).astype(np.uint8))
    assert brightcli("normalize a.tif in -o out --dtype float32 --summary all.csv -j 1").status == 0
    assert tifffile.imread("out/2.tif").dtype == np.float32
    rows = csv.DictReader(Path("all.csv").read_text().splitlines())
    assert [float(row["a"]) for row in rows] == pytest.approx([0.5, 16], rel=1e-3)


def test_single_pair_is_written_into_output_directory(brightcli):
    assert brightcli("subtract a.tif b.tif -o out/").status == 0
    assert Path("out/b.tif").is_file()


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("subtract before after -o after", "replace the input"),
        ("subtract before after -o a.tif", "directory"),
        ("subtract a.tif before/x.tif after/x.tif -o out", "both be named x"),
        ("subtract before after -o out --figure f.png", "{name}"),
        ("subtract before after -o out --format bmp", "--format"),
        ("subtract before after -o out --update --no-report", "--no-report"),
        ("subtract before after -o out --summary s.xlsx", ".csv"),
        ("subtract missing.tif after -o out", "missing.tif"),
        ("subtract before . -o out", "matching names"),
        ("detect before . -o out", "band files of one image with commas"),
        ("detect before after -o out --labels out/{name}.tif", "two outputs"),
    ],
)
def test_invalid_request_exits_2_before_any_job_runs(brightcli, line, expected_text):
    write_pair_directories({"x": 0, "y": 8})
    files = read_directory_tree()
    status, _, err = brightcli(line)
    assert (status, err.count("\n")) == (2, 1)
    assert expected_text in err
    assert read_directory_tree() == files
    assert not Path("out").exists()


def test_failed_item_does_not_affect_other_items(brightcli):
    write_pair_directories({"x": 0, "y": 0, "z": 8})
    Path("after/y.tif").write_text("not an image")
    status, out, err = brightcli("detect before after -o out --fail-regions 0")
    assert status == 2
    assert "after/y.tif" in err
    assert " ".join(out.split()).endswith("done 2 skipped 0 failed 1 rejected 1")
    assert sorted(os.listdir("out")) == ["x.tif", "x.tif.json", "z.tif", "z.tif.json"]


@pytest.mark.parametrize("existing_path", ["out/x.tif", "out/x.tif.json", "out/x.csv"])
def test_file_not_listed_in_a_report_is_replaced_only_with_overwrite(brightcli, existing_path):
    write_pair_directories({"x": 0, "y": 8})
    Path("out").mkdir()
    Path(existing_path).write_text("{}")
    line = "detect before after -o out --regions out/{name}.csv --json"
    assert parse_statuses(brightcli(line)) == {"x": "failed", "y": "done"}
    assert Path(existing_path).read_text() == "{}"
    assert brightcli(f"{line} --overwrite").status == 0
    assert parse_statuses(brightcli(line)) == {"x": "done", "y": "done"}


def test_update_recomputes_exactly_the_modified_items(brightcli):
    write_pair_directories(dict.fromkeys(["same", "edited", "deleted", "replaced", "sidecar"], 4))
    line = "subtract before after -o out --update --json"
    brightcli(line)
    stat_result = os.stat("after/edited.tif")
    tifffile.imwrite("after/edited.tif", tifffile.imread("b.tif"))
    os.utime("after/edited.tif", ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    os.remove("out/deleted.tif")
    brightcli("subtract a.tif b.tif -o out/replaced.tif --no-report")
    Path("after/sidecar.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand></PAMDataset>'
    )
    statuses = parse_statuses(brightcli(f"{line} --overwrite"))
    assert [name for name, status in statuses.items() if status != "done"] == ["same"]
    assert set(parse_statuses(brightcli(f"{line} --jobs 1")).values()) == {"skipped"}
    assert set(parse_statuses(brightcli(f"{line} --tail darker")).values()) == {"done"}


@pytest.mark.parametrize(
    "line",
    [
        "normalize a.tif b.tif --method irmad -o out.tif",
        "normalize --per-frame series.tif --axes TYX -o out.tif",
        "normalize --apply coefficients.json b.tif -o out.tif",
        "normalize --joint a.tif b.tif -o out",
        "subtract a.tif b.tif --align --nodata nan -o out.tif",
        "fuse map.tif map.tif -o out.tif",
        "threshold map.tif --pixel-size 1,2mm -o out.tif",
        "detect series.tif series.tif --axes TYX --fail-regions 9 -o out.tif",
    ],
)
def test_cached_report_gives_the_same_json_and_summary(brightcli, line):
    tifffile.imwrite("series.tif", np.stack([generate_pair(seed)[0] for seed in (1, 2)]))
    Path("coefficients.json").write_text('{"coefficients": [{"channel": 0, "a": 2, "b": -1}]}')
    brightcli("subtract a.tif b.tif -o map.tif")
    computed = brightcli(line)
    assert computed.status == 0
    cached = brightcli(f"{line} --update")
    assert cached.out.split() == computed.out.replace("wrote", "up to date").split()
    assert cached.err == computed.err
    report_path = Path("out/joint.json" if "--joint" in line else "out.tif.json")
    assert parse_strict_json(brightcli(f"{line} --update --json").out) == parse_strict_json(
        report_path.read_text()
    )


def test_update_recomputes_if_the_stored_report_is_malformed(brightcli):
    line = "detect a.tif b.tif -o out/ --update --json"
    brightcli(line)
    report_path = Path("out/b.tif.json")
    mtime_ns = report_path.stat().st_mtime_ns
    report_path.write_text(report_path.read_text().replace('"valid_pixels": 5120', '"valid_pixels": "all"'))
    os.utime(report_path, ns=(mtime_ns, mtime_ns))
    assert parse_statuses(brightcli(line)) == {"b": "done"}


def test_update_restores_gate_result_and_stamp(brightcli):
    write_pair_directories({"unchanged": 0, "changed": 8})
    line = "detect before after -o out --update --fail-regions 0 --json --stamp"
    assert brightcli(f"{line} out/{{name}}.ok").status == 1
    os.remove("out/unchanged.ok")
    second_run = brightcli(f"{line} out/{{name}}.ok")
    assert (second_run.status, set(parse_statuses(second_run).values())) == (1, {"skipped"})
    assert [path.name for path in Path("out").glob("*.ok")] == ["unchanged.ok"]
    assert (brightcli(f"{line} all.ok").status, Path("all.ok").exists()) == (1, False)
    tifffile.imwrite("after/changed.tif", tifffile.imread("after/unchanged.tif"))
    assert (brightcli(f"{line} all.ok").status, Path("all.ok").exists()) == (0, True)


@pytest.mark.parametrize("jobs", [1, 2])
def test_killed_worker_fails_only_its_item(brightcli, jobs):
    write_pair_directories(dict.fromkeys("pqrs", 4))
    line = f"subtract before after -o out --json --update --jobs {jobs}"
    result = run_in_subprocess(line, create_signal_prelude("SIGKILL", "q.tif"))
    assert (result.status, parse_statuses(result)) == (
        2,
        {"p": "done", "q": "failed", "r": "done", "s": "done"},
    )
    assert sorted(os.listdir("out")) == [
        f"{name}.tif{extension}" for name in "prs" for extension in ("", ".json")
    ]
    assert parse_statuses(brightcli(line)) == {"p": "skipped", "q": "done", "r": "skipped", "s": "skipped"}


def test_update_resumes_interrupted_batch(brightcli):
    write_pair_directories(dict.fromkeys("pqrs", 4))
    line = "subtract before after -o out --json --update --jobs 1 --summary s.csv"
    interrupt_prelude = create_signal_prelude("SIGINT", "r.tif").replace("os.kill(os.getpid()", "os.killpg(0")
    result = run_in_subprocess(line, interrupt_prelude, start_new_session=True)
    assert (result.status, result.err) == (130, "")
    assert not [name for name in read_directory_tree() if Path(name).name.startswith(".")]
    assert parse_statuses(brightcli(line)) == {"p": "skipped", "q": "skipped", "r": "done", "s": "done"}


def test_manifest_paths_are_relative_to_the_manifest(brightcli):
    write_pair_directories({"x": 0, "y": 8})
    tifffile.imwrite("half.tif", np.uint8(np.indices((64, 80))[0] < 32))
    Path("manifests").mkdir()
    Path("manifests/l.csv").write_text(
        "before,after,mask,name\n../before/x.tif,../after/x.tif,,\n"
        "../before/y.tif,../after/y.tif,../half.tif,site 2\n"
    )
    lines = map(parse_strict_json, brightcli("detect --pairs manifests/l.csv -o out --json").out.splitlines())
    assert [(line["output"], line["valid_pixels"]) for line in lines] == [
        ("out/x.tif", 5120),
        ("out/site 2.tif", 2560),
    ]
    assert brightcli("normalize --pairs manifests/l.csv -o normalized").status == 0
    assert (
        "replace the input"
        in brightcli("detect --pairs manifests/l.csv -o out --summary manifests/l.csv").err
    )


@pytest.mark.parametrize("name", ["../escape", "/escape", "a\\b", "..", "x"])
def test_manifest_name_must_be_a_unique_file_name(brightcli, name):
    Path("l.csv").write_text(f"before,after,name\na.tif,b.tif,x\na.tif,b.tif,{name}\n")
    status, _, err = brightcli("subtract --pairs l.csv -o out")
    assert status == 2
    assert err.startswith("error: l.csv, line")
    assert not Path("out").exists()


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.names = [], [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.sources += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        if self.tags[-1:] == ["h2"]:
            self.names.append(data.strip())


@pytest.mark.parametrize(
    ("line", "thumbnail_count", "column"),
    [
        ("normalize a.tif b.tif", 3, "a"),
        ("normalize --per-frame series.tif", 2, "a_max"),
        ("subtract a.tif b.tif", 3, "flatness_0.001"),
        ("fuse map.tif", 2, "flatness_0.001"),
        ("threshold map.tif", 1, "flagged_pixels"),
    ],
)
def test_each_command_has_table_columns_and_thumbnails(brightcli, line, thumbnail_count, column):
    tifffile.imwrite("series.tif", np.stack([generate_pair(seed)[0] for seed in (1, 2)]))
    brightcli("subtract a.tif b.tif -o map.tif")
    assert brightcli(f"{line} -o out/ --summary s.csv --summary s.html").status == 0
    (row,) = csv.DictReader(Path("s.csv").read_text().splitlines())
    assert float(row[column]) > 0
    assert len(ParsedPage("s.html").sources) == thumbnail_count


def test_summaries_escape_item_names(brightcli):
    write_pair_directories({"<script>x": 4, "=1+1": 12, "corrupt": 0, "unchanged": 0})
    Path("after/corrupt.tif").write_text("not an image")
    line = "detect before after -o out --summary s.csv --summary s.html --update"
    for status in ("done", "skipped"):
        brightcli(line)
        rows = list(csv.DictReader(Path("s.csv").read_text().splitlines()))
        assert [row["name"] for row in rows] == ["<script>x", "'=1+1", "corrupt", "unchanged"]
        assert [row["status"] for row in rows] == [status, status, "failed", status]
        assert int(rows[1]["flagged_pixels"]) == np.count_nonzero(tifffile.imread("out/=1+1.tif"))
        page = ParsedPage("s.html")
        assert page.names == ["corrupt", "=1+1", "<script>x", "unchanged"]
        assert "script" not in page.tags
        assert [source[:15] for source in page.sources] == ["data:image/png;"] * 6


def test_joint_summary_has_a_row_for_each_image(brightcli):
    tifffile.imwrite("double.tif", tifffile.imread("a.tif") * 2)
    for status in ("done", "skipped"):
        line = "normalize --joint a.tif double.tif -o out --summary s.csv --summary s.html --update"
        assert brightcli(line).status == 0
        first, second = csv.DictReader(Path("s.csv").read_text().splitlines())
        assert (second["status"], second["image"], second["output"]) == (
            status,
            "double.tif",
            "out/double.tif",
        )
        assert float(first["a"]) / float(second["a"]) == pytest.approx(2, rel=1e-3)
        assert len(ParsedPage("s.html").sources) == 4
