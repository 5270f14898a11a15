import csv
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brightcli.batch.discovery import get_natural_sort_key
from brightcli.batch.manifest import read_manifest, resolve_manifest_path
from brightcli.commands.roles import Input
from brightcli.errors import BrightcliError
from tests.support.cli import read_report, run_in_subprocess

INPUTS_BY_HEADING = {"before": Input.BEFORE, "after": Input.AFTER}


def read_paths(path):
    return [row.paths for row in read_manifest(path, INPUTS_BY_HEADING, [Input.BEFORE, Input.AFTER])]


@pytest.mark.parametrize(
    "text",
    [
        "before,after\né.tif,b c.tif",
        "\ufeffBefore,AFTER\r\né.tif,b c.tif\r\n",
        "before,after\ré.tif,b c.tif\r",
        "sep=;\nbefore;after;note\né.tif;b c.tif;1,5\n;;\n",
        "Survey, spring\n\n\tafter\tbefore\n\tb c.tif\té.tif\n",
        ' before , after\n é.tif , "b c.tif",,\n\nbefore,after\n',
    ],
)
def test_spreadsheet_dialects_are_read(tmp_path, text):
    (tmp_path / "l.csv").write_bytes(text.encode())
    assert read_paths(tmp_path / "l.csv") == [{"before": "é.tif", "after": "b c.tif"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a.tif,b.tif\n", "no header row"),
        (b"before,after\na.tif\0,b.tif\n", "line 2: a name contains a control"),
        (b"", "no header row"),
        (b"before,after,after\n", "two after columns"),
        (b"before,after\na.tif,\n", "line 2: has no after"),
        (b"before,after\na,1.tif,b.tif\n", "line 2: has more cells"),
        (b'before,after\na.tif,"b.tif\nc.tif,d.tif\n', "line 2"),
        ("before,after\né.tif,b.tif\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_ambiguous_manifest_raises_with_its_cause(tmp_path, content, cause):
    (tmp_path / "l.csv").write_bytes(content)
    with pytest.raises(BrightcliError, match=cause):
        read_paths(tmp_path / "l.csv")


FILE_NAMES = st.text("ab ,;|\"'é", max_size=8).map(lambda middle: f"x{middle}.tif")


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.tuples(FILE_NAMES, FILE_NAMES), max_size=4), st.sampled_from(",;\t"))
def test_names_round_trip_with_each_delimiter(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "l.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("before", "after"), *rows])
    assert [(row["before"], row["after"]) for row in read_paths(path)] == rows


def test_backslashes_are_path_separators():
    assert resolve_manifest_path("scans\\a.tif", Path("manifests")) == Path("manifests/scans/a.tif")


def test_natural_sort_compares_digits_as_numbers():
    assert sorted(["b1", "a10", "A2", "10", "9", "a²"], key=get_natural_sort_key) == [
        "9",
        "10",
        "A2",
        "a10",
        "a²",
        "b1",
    ]


@pytest.mark.parametrize(
    "heading",
    ["masks", "maks", "msk", "Mask file", "mask_path", "mask 2", "mask1", "names", "after2", "befor"],
)
def test_near_miss_of_a_heading_is_rejected(brightcli, heading):
    Path("l.csv").write_text(f"before,after,{heading}\na.tif,b.tif,a.tif\n")
    status, _, err = brightcli("detect --pairs l.csv -o out")
    assert (status, repr(heading) in err) == (2, True)


def test_other_columns_are_copied_to_the_summary_as_text(brightcli):
    cells = {"task": "007", "before_date": "=1+1", "notes": "two\nlines", "@site": "é\xa0\u200dx", "date": ""}
    with open("l.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["before", "after", *cells], ["a.tif", "b.tif", *cells.values()]])
    assert brightcli("detect --pairs l.csv -o out --summary s.csv").status == 0
    (row,) = csv.DictReader(Path("s.csv").read_text("utf-8").splitlines())
    assert [*row.items()][-6:] == [
        ("notes", ""),
        ("task", "007"),
        ("before_date", "'=1+1"),
        ("pairs_notes", r"two\nlines"),
        ("'@site", "é\xa0\u200dx"),
        ("date", ""),
    ]


def test_name_outside_the_file_system_encoding_is_rejected(brightcli):
    Path("l.csv").write_text("before,after,name\na.tif,b.tif,é\n", encoding="utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    status, _, err = run_in_subprocess("detect --pairs l.csv -o out", env=environment)
    assert (status, "UTF-8 locale" in err) == (2, True)


def test_fuse_reads_map_columns_with_any_number(brightcli):
    brightcli("subtract a.tif b.tif -o m.tif")
    Path("l.csv").write_text("map1000,map1,map2\nm.tif,m.tif,m.tif\n")
    assert brightcli("fuse --pairs l.csv -o out").status == 0
    assert list(read_report("out/m.tif")["inputs"]) == ["map1", "map2", "map1000"]
