"""The program as a process: exit statuses, streams, signals and start-up."""

import os
import pty
import resource
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import tifffile

from brightcli import __version__
from brightcli.cli.app import COMMANDS, load_command
from brightcli.cli.options import CommonOptions
from tests.support.cli import (
    ENVIRONMENT,
    create_signal_prelude,
    generate_pair,
    parse_strict_json,
    read_directory_tree,
    read_report,
    run_in_subprocess,
)


def test_version_exits_0_and_missing_command_exits_2(brightcli):
    assert brightcli("--version") == (0, f"brightcli {__version__}\n", "")
    assert brightcli("").status == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_output_option_first_and_has_examples(brightcli, command):
    status, out, _ = brightcli(f"{command} -h")
    assert status == 0
    assert out.split("Options:\n")[1].lstrip().startswith("-o, --output")
    assert f"brightcli {command} " in out.split("Examples:\n")[1]


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("subtrakt a.tif b.tif -o m.tif", "subtrakt"),
        ("subtract a.tif b.tif", "--output"),
        ("subtract a.tif -o m.tif", "AFTER"),
        ("subtract a.tif b.tif -o m.tif --tale both", "--tail"),
        ("subtract a.tif b.tif -o m.tif --tail up", "brighter"),
        ("subtract a.tif b.tif -o m.tif --smooth 1,5", "not a number"),
        ("subtract a.tif b.tif -o m.tif --bins 1.5", "not an integer"),
        ("subtract a.tif b.tif -o m.tif --nodata zero", "--nodata"),
        ("subtract a.tif b.tif -o m.tif --jobs 0", "--jobs"),
        ("subtract a.tif b.tif -o m.tif --mask=", "empty"),
        ("subtract a.tif missing.tif -o m.tif", "missing.tif"),
        ("subtract a.tif empty.tif -o m.tif", "empty.tif"),
        ("subtract a.tif truncated.tif -o m.tif", "truncated.tif"),
        ("subtract a.tif small.tif -o m.tif --no-align", "80 x 64"),
        ("subtract a.tif zeros.tif -o m.tif", "constant"),
        ("subtract a.tif b.tif -o m.tif --mask zeros.tif", "zeros.tif"),
        ("subtract a.tif b.tif -o m.jpg", "lossy"),
        ("subtract a.tif b.tif -o a.tif/m.tif", "cannot be written"),
        ("subtract a.tif b.tif -o b.tif", "replace the input"),
        ("subtract a.tif b.tif -o symlink.tif", "replace the input"),
        ("subtract a.tif b.tif -o hardlink.tif", "replace the input"),
        ("subtract symlink.tif b.tif -o here/a.tif", "replace the input"),
        ("subtract a.tif b.tif -o zeros.tif --mask zeros.tif", "replace the input"),
        ("subtract a.tif b.tif -o m.png --figure here/m.png", "two outputs"),
        ("subtract a.tif b.tif -o m.tif --figure f.gif", ".png"),
        ("subtract a.tif b.tif -o m.tif --report pipe", "pipe"),
        ("subtract a.tif b.tif -o m.tif --report r.json --no-report", "choose one"),
        ("subtract a.tif b.tif -o m.tif --format png", "--format"),
        ("detect a.tif b.tif small.tif -o m.tif", "directory"),
        ("detect a.tif b.tif -o m.tif --map m.jpg", "lossy"),
        ("detect a.tif b.tif -o m.tif --level 0.1 --fdr 0.1", "choose one"),
        ("detect a.tif b.tif -o m.tif --fail-above 5", "fraction"),
        ("detect a.tif b.tif -o m.tif --pixel-size 0.5,0.5", "unit"),
        ("detect a.tif b.tif -o m.tif --stamp notes.txt", "found 9 bytes"),
        ("threshold a.tif -o m.tif", "not a p-value map"),
        ("fuse a.tif -o m.tif --window 4", "--window"),
    ],
)
def test_invalid_input_exits_2_and_modifies_no_file(brightcli, line, expected_text):
    tifffile.imwrite("small.tif", tifffile.imread("b.tif")[:50])
    tifffile.imwrite("zeros.tif", np.zeros((64, 80), np.uint8))
    Path("truncated.tif").write_bytes(Path("b.tif").read_bytes()[:3000])
    Path("empty.tif").touch()
    Path("m.tif").write_text("previous output")
    Path("notes.txt").write_text("user data")
    Path("symlink.tif").symlink_to("a.tif")
    Path("here").symlink_to(".")
    os.link("a.tif", "hardlink.tif")
    os.mkfifo("pipe")
    original_files = read_directory_tree()
    status, out, err = brightcli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert expected_text in err
    assert read_directory_tree() == original_files


def test_json_prints_only_the_report(brightcli):
    out = brightcli("subtract a.tif b.tif -o m.tif --json --nodata -1e3").out
    assert parse_strict_json(out) == read_report("m.tif")
    assert read_report("m.tif")["settings"]["nodata"] == -1000
    assert (
        parse_strict_json(brightcli("subtract a.tif b.tif -o m.tif --json --nodata nan").out)["settings"][
            "nodata"
        ]
        == "nan"
    )


def test_report_can_be_redirected_or_disabled(brightcli):
    assert brightcli("subtract a.tif b.tif -o m.tif -q --report r.json") == (0, "", "")
    brightcli("subtract a.tif b.tif -o n.tif --no-report")
    assert set(read_directory_tree()) == {"a.tif", "b.tif", "m.tif", "n.tif", "r.json"}


def test_pixels_do_not_depend_on_jobs_or_compression(brightcli):
    # Large enough for several blocks, without which no thread would start.
    for name, image in zip(("a.tif", "b.tif"), generate_pair(shape=(600, 1000)), strict=True):
        tifffile.imwrite(name, image)
    brightcli("subtract a.tif b.tif -o one.tif --jobs 1")
    brightcli("subtract a.tif b.tif -o two.tif --jobs 3 --compress")
    assert np.array_equal(tifffile.imread("one.tif"), tifffile.imread("two.tif"))
    with tifffile.TiffFile("one.tif") as one, tifffile.TiffFile("two.tif") as two:
        assert one.pages[0].compression == 1 != two.pages[0].compression


def run_in_terminal(*arguments):
    controller_fd, terminal_fd = pty.openpty()
    script = "from brightcli.cli import console, main; console.PROGRESS_DELAY_SECONDS = 0; main()"
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments], stdout=terminal_fd, stderr=terminal_fd, env=environment
    ):
        os.close(terminal_fd)
        terminal_output = b""
        with suppress(OSError):
            while chunk := os.read(controller_fd, 4096):
                terminal_output += chunk
    os.close(controller_fd)
    return terminal_output.decode()


def test_control_characters_in_file_names_are_escaped(brightcli):
    name, escaped_name = "[red]é :smile:\x1b]0;x\x07\n\udcff.tif", r"[red]é :smile:\x1b]0;x\x07\n\udcff.tif"
    assert escaped_name in brightcli("subtract a.tif b.tif -o", name).out
    assert read_report(name)["output"] == name
    assert escaped_name in brightcli("subtract a.tif -o m.tif", f"no{name}").err
    terminal_output = run_in_terminal("subtract", "a.tif", "b.tif", "-o", name)
    assert escaped_name in terminal_output
    assert "writing the map" in terminal_output
    assert escaped_name in run_in_terminal("subtract", "a.tif", f"no{name}", "-o", "m.tif")


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_signal_preserves_previous_output_and_removes_temporary_files(brightcli, name, status):
    brightcli("subtract b.tif a.tif -o m.tif")
    original_files = read_directory_tree()
    assert run_in_subprocess("subtract a.tif b.tif -o m.tif", create_signal_prelude(name)) == (status, "", "")
    assert read_directory_tree() == original_files


def test_next_run_removes_temporary_files_after_sigkill(brightcli):
    run_in_subprocess("subtract a.tif b.tif -o m.tif", create_signal_prelude("SIGKILL"))
    assert (
        {name for name in read_directory_tree() if not name.startswith(".")}
        == {"a.tif", "b.tif"}
        != set(read_directory_tree())
    )
    brightcli("subtract a.tif b.tif -o m.tif")
    assert set(read_directory_tree()) == {"a.tif", "b.tif", "m.tif", "m.tif.json"}


@pytest.mark.parametrize(
    ("line", "max_file_bytes"), [("subtract a.tif b.tif", 5000), ("detect a.tif b.tif", 900)]
)
def test_full_disk_preserves_previous_output_and_removes_temporary_files(brightcli, line, max_file_bytes):
    brightcli("subtract b.tif a.tif -o m.tif")
    original_files = read_directory_tree()
    status, _, err = run_in_subprocess(
        f"{line} -o m.tif",
        "import sys; sys.dont_write_bytecode = True",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)),
    )
    assert (status, err.count("\n")) == (2, 1)
    assert "cannot be written" in err
    assert read_directory_tree() == original_files


def test_closed_stdout_is_not_an_error(brightcli):
    assert run_in_subprocess("subtract a.tif b.tif -o m.tif", preexec_fn=lambda: os.close(1)) == (0, "", "")


@pytest.mark.parametrize(
    ("line", "expected_status"),
    [
        ("--help", 0),
        ("subtract a.tif b.tif -o m.tif --json", 0),
        ("detect a.tif missing.tif -o m.tif", 2),
        ("detect a.tif b.tif c.tif -o out -j 1 --fail-regions 0 --summary s.csv", 1),
    ],
)
def test_closed_pipes_do_not_affect_the_run(brightcli, line, expected_status):
    os.link("b.tif", "c.tif")
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run(
        ["brightcli", *line.split()], stdout=writer, stderr=writer, env=ENVIRONMENT, check=False
    )
    os.close(writer)
    assert (process.returncode, Path("s.csv").exists()) == (expected_status, "--summary" in line)


def test_json_that_cannot_be_written_is_an_error(brightcli):
    line = "detect a.tif b.tif -o m.tif --json --stamp ok"
    status, _, err = run_in_subprocess(line, "import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)")
    assert (status, err, Path("ok").exists()) == (2, "error: stdout: no space left on device\n", False)


def test_wildcards_are_expanded_on_windows(brightcli):
    prelude = (
        "import os, types, typer.core\ntyper.core.os = types.SimpleNamespace(**vars(os) | {'name': 'nt'})"
    )
    assert run_in_subprocess("subtract a.tif b.t?f -o out", prelude).status == 0
    assert Path("out/b.tif").exists()


@pytest.mark.parametrize(
    ("line", "unused_module"),
    [
        ("--help", "numpy"),
        ("--version", "numpy"),
        ("detect --help", "numpy"),
        ("normalize a.tif b.tif -o m.tif", "brightcli.engine.change.subtract"),
        ("subtract a.tif b.tif -o m.tif --smooth 1", "brightcli.engine.normalization"),
    ],
)
def test_start_up_imports_only_what_is_used(brightcli, line, unused_module):
    status, out, _ = run_in_subprocess(
        line, "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    )
    forbidden_modules = {
        unused_module,
        "pydantic",
        "rich",
        "scipy",
        "matplotlib",
        "multiprocessing",
        "PIL",
        "brightcli.api",
    }
    assert status == 0
    assert not forbidden_modules & set(out.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_shared_options_have_equal_defaults_in_all_commands(name):
    def get_defaults(command):
        return {parameter.name: parameter.default for parameter in load_command(command).params}

    defaults, detect_defaults = get_defaults(name), get_defaults("detect")
    assert {field.name for field in fields(CommonOptions)} - {"is_gated"} <= set(defaults)
    assert defaults | detect_defaults == detect_defaults | defaults


@pytest.mark.parametrize(
    ("words", "expected_completions"),
    [("thr", "threshold"), ("detect --fail-r", "--fail-regions"), ("detect --tail b", "both brighter")],
)
def test_shell_completion(words, expected_completions):
    completion_variables = {
        "_BRIGHTCLI_COMPLETE": "complete_bash",
        "COMP_WORDS": f"brightcli {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    status, out, _ = run_in_subprocess("", env=os.environ | completion_variables)
    assert (status, out.split()) == (0, expected_completions.split())
