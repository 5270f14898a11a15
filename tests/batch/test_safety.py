"""No pass covers less than all inputs or outlives a failure, and no file of the user's is replaced."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from astropy.io import fits

from tests.support.cli import (
    generate_pair,
    parse_strict_json,
    read_directory_tree,
    read_report,
    run_in_subprocess,
    write_pair_directories,
)

GATE = "--fail-regions 0 --stamp all.ok"
BATCH = "detect before after -o out -j 1"


def parse_statuses(result):
    return {line["name"]: line["status"] for line in map(parse_strict_json, result.out.splitlines())}


@pytest.mark.parametrize("removed_path", ["before/y.tif", "after/y.tif", "masks/y.tif"])
def test_unpaired_file_fails_its_item_and_revokes_its_pass(brightcli, removed_path):
    write_pair_directories({"x": 0, "y": 0})
    shutil.copytree("before", "masks")
    line = f"{BATCH} --mask masks --json {GATE}"
    assert brightcli(line).status == 0
    os.remove(removed_path)
    result = brightcli(line)
    assert (result.status, parse_statuses(result)) == (2, {"x": "done", "y": "failed"})
    assert not Path("all.ok").exists()
    assert (read_report("out/x.tif")["passed"], read_report("out/y.tif")["passed"]) == (True, False)


def test_gate_rejects_images_in_subdirectories_other_than_outputs(brightcli):
    write_pair_directories({"x": 0})
    for directory in ("after/first", "after/second", "after/second"):
        assert brightcli(f"detect before after -o {directory} {GATE}").status == 0
    shutil.copytree("before", "after/site/day")
    assert brightcli(BATCH).status == 0
    status, _, err = brightcli(f"{BATCH} {GATE}")
    assert (status, "after/site/day" in err, Path("all.ok").exists()) == (2, True, False)


def test_selector_applies_to_each_file_of_a_directory(brightcli):
    for index, directory in enumerate(("before", "after")):
        Path(directory).mkdir()
        extensions = [fits.ImageHDU(generate_pair(side=side)[index], name=f"CCD{side}") for side in (0, 8)]
        fits.HDUList([fits.PrimaryHDU(), *extensions]).writeto(f"{directory}/x.fits")
    assert brightcli(f"{BATCH} {GATE}").status == 2
    assert brightcli(f"detect before[1] after[CCD0] -o out {GATE} --summary s.html").status == 0
    assert brightcli(f"detect before[2] after[CCD8] -o out {GATE}").status == 1
    assert "replace the input" in brightcli("detect before/x.fits[1] after/x.fits[1] -o after/x.fits").err


def test_multi_file_ome_set_is_one_item(brightcli):
    Path("sets").mkdir()
    planes = "".join(
        f'<TiffData FirstT="{index}" PlaneCount="1"><UUID FileName="t{index}.ome.tif">urn:uuid:{index}</UUID>'
        "</TiffData>"
        for index in range(2)
    )
    for index in range(2):
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{index}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" '
            f'Type="uint16" SizeX="80" SizeY="64" SizeZ="1" SizeC="1" SizeT="2">{planes}'
            "</Pixels></Image></OME>"
        )
        tifffile.imwrite(f"sets/t{index}.ome.tif", generate_pair(index)[1], description=xml, metadata=None)
    (report,) = map(parse_strict_json, brightcli("detect a.tif sets -o out --json").out.splitlines())
    assert (report["name"], len(report["frames"])) == ("t0", 2)


@pytest.mark.parametrize("stamp", ["all.ok", "{name}.ok"])
@pytest.mark.parametrize(
    "invalid_line",
    [
        f"{BATCH} --unknown",
        f"{BATCH} --min-size many",
        f"{BATCH} --fail-above 5",
        f"{BATCH} --mask missing.tif",
        "detetc before after --output=out",
        "detect before missing -qo out",
    ],
)
def test_failed_command_revokes_stamps_and_passes_until_update(brightcli, stamp, invalid_line):
    write_pair_directories({"x": 0, "y": 0})
    gate = f"--fail-regions 0 --stamp {stamp}"
    assert brightcli(f"{BATCH} {gate}").status == 0
    files = read_directory_tree()
    assert brightcli(f"{invalid_line} {gate}").status == 2
    assert not list(Path().glob("*.ok"))
    assert read_report("out/x.tif")["passed"] is False
    assert set(parse_statuses(brightcli(f"{BATCH} {gate} --update --json")).values()) == {"skipped"}
    assert read_directory_tree() == files


@pytest.mark.parametrize(("gate", "is_kept"), [("--fail-regions 0", False), ("", True)])
def test_failed_command_removes_summaries_that_record_a_pass(brightcli, gate, is_kept):
    write_pair_directories({"x": 8, "y": 0})
    line = f"{BATCH} {gate} --summary s.csv --summary=s.html"
    brightcli(line)
    assert all(Path(name).exists() for name in ("s.csv", "s.html"))
    assert brightcli(f"{line} --unknown").status == 2
    assert [Path(name).exists() for name in ("s.csv", "s.html")] == [is_kept] * 2


@pytest.mark.parametrize(
    "options",
    [
        "--pairs s.csv --summary ./s.csv",
        "--pair=s.csv --summary s.csv",
        "--summary other.csv --summary other.html --summary a.tif --summary",
    ],
)
def test_failed_command_keeps_a_summary_path_that_is_an_input_or_another_file(brightcli, options):
    write_pair_directories({"x": 0})
    assert brightcli(f"{BATCH} --fail-regions 0 --summary s.csv").status == 0
    Path("other.csv").write_text("name,status,passed\nx,done,true\n")
    Path("other.html").write_text("<article>passed</article>")
    files = read_directory_tree()
    assert brightcli(f"detect -o new {options}").status == 2
    assert read_directory_tree() == files


def test_interrupt_revokes_stamp_and_pass(brightcli):
    line = f"detect a.tif b.tif -o m.tif --report r.json {GATE} --fail-regions 9"
    assert brightcli(line).status == 0
    prelude = (
        "import os, signal\n"
        "from brightcli.cli import execute\n"
        "execute._get_mask_inputs = lambda _: os.kill(os.getpid(), signal.SIGTERM)"
    )
    assert run_in_subprocess(line, prelude).status == 143
    assert (Path("all.ok").exists(), read_report("r")["passed"]) == (False, False)


@pytest.mark.parametrize("option", ["--no-report", "--report elsewhere.json"])
def test_replacing_an_output_removes_its_report_and_gdal_sidecars(brightcli, option):
    brightcli("detect a.tif b.tif -o m.tif")
    brightcli("subtract a.tif b.tif -o map.tif")
    for name in ("m.tif.aux.xml", "m.tif.ovr", "m.tif.msk", "map.tif.ovr", "labels.tif.json"):
        Path(name).write_text("{}")
    assert brightcli(f"detect a.tif b.tif -o m.tif --map map.tif --labels labels.tif {option}").status == 0
    expected_names = {"a.tif", "b.tif", "m.tif", "map.tif", "labels.tif", "labels.tif.json"}
    assert set(read_directory_tree()) - {"elsewhere.json"} == expected_names


def test_report_that_is_an_input_is_not_removed(brightcli):
    brightcli("normalize a.tif b.tif -o m.tif")
    assert brightcli("normalize --apply m.tif.json b.tif -o m.tif --no-report").status == 0
    assert Path("m.tif.json").exists()


def remove_checksums(report_path):
    """Convert a report to the form that version 0.1.0 wrote."""
    stat_result, document = report_path.stat(), json.loads(report_path.read_text())
    del document["checksums"]
    report_path.write_text(json.dumps(document))
    os.utime(report_path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("directory", ["out", "copies/out"])
def test_batch_replaces_only_unmodified_outputs(brightcli, has_checksums, directory):
    write_pair_directories({"edited": 8, "intact": 8})
    line = "detect before after -j 1 --json -o {0} --regions {0}/tables/{{name}}.csv"
    brightcli(line.format("out"))
    for report_path in [] if has_checksums else Path("out").glob("*.json"):
        remove_checksums(report_path)
    edited_path = Path("out/tables/edited.csv")
    edited_text = edited_path.read_text().swapcase()
    edited_path.write_text(edited_text)
    shutil.copytree("out", "copies/out", copy_function=shutil.copy if has_checksums else shutil.copy2)
    assert parse_statuses(brightcli(line.format(directory))) == {"edited": "failed", "intact": "done"}
    assert Path(directory, "tables/edited.csv").read_text() == edited_text


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        (f"{BATCH} --labels copies/{{name}}.tif", "no brightcli report"),
        ("subtract before after -o out", "output of brightcli detect"),
    ],
)
def test_batch_preserves_files_at_other_paths_or_of_other_commands(brightcli, line, expected_text):
    write_pair_directories({"x": 8})
    brightcli(f"{BATCH} --labels labels/{{name}}.tif")
    shutil.copytree("labels", "copies")
    files = read_directory_tree()
    status, _, err = brightcli(line)
    assert (status, expected_text in err) == (2, True)
    assert read_directory_tree() == files


def test_outputs_are_kept_and_up_to_date_if_utime_is_not_permitted(brightcli, monkeypatch):
    def reject_utime(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "utime", reject_utime)
    line = "detect a.tif b.tif -o out --json"
    assert [parse_statuses(brightcli(f"{line} {option}"))["b"] for option in ("", "", "--update")] == [
        "done",
        "done",
        "skipped",
    ]
    assert np.count_nonzero(tifffile.imread("out/b.tif")) >= 64


@pytest.mark.parametrize(
    ("line", "expected_path"),
    [
        ("a.tif b.tif -o new/directory/m.tif", "new/directory/m.tif"),
        ("a.tif b.tif -o m.tif --regions new/r.csv", "new/r.csv"),
        ("a.tif after/x.tif -o new", "new/x.tif"),
        ("a.tif b.tif -o {name}_mask.png", "b_mask.png"),
        ("before after -o new/{name}_mask.png", "new/y_mask.png"),
        ("before after -o new/{name}", "new/y/y.tif"),
    ],
)
def test_output_path_is_created(brightcli, line, expected_path):
    write_pair_directories({"x": 0, "y": 0})
    assert brightcli(f"detect {line}").status == 0
    assert Path(expected_path).is_file()


def test_one_file_is_paired_by_name_like_several(brightcli):
    write_pair_directories({"x": 0, "y": 0})
    shutil.copytree("before", "masks")

    def run_batch(inputs):
        return parse_statuses(brightcli(f"detect {inputs} -o out --json"))

    assert run_batch("a.tif after/y.tif --mask masks") == {"y": "done"}
    assert run_batch("before after/y.tif") == {"x": "failed", "y": "done"}
    assert run_batch("before b.tif") == {"x": "done", "y": "done"}


def test_spawned_workers_write_the_same_files_as_forked_workers(brightcli):
    write_pair_directories({"x": 0, "y": 8, "z": 4})
    line = "detect a.tif after -o out --jobs 2 --exclude b.tif:values=0 --summary s.html"
    assert brightcli(line).status == 0
    files = read_directory_tree()
    shutil.rmtree("out")
    result = run_in_subprocess(
        line, "from brightcli.batch.executors import pool; pool.START_METHOD = 'spawn'"
    )
    assert (result.status, result.err) == (0, "")
    assert read_directory_tree() == files
