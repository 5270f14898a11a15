"""The speed benchmark runs and reports its results. No timing is asserted."""

import subprocess
import sys
from pathlib import Path

from tests.benchmarks.speed.timing import measure_commands
from tests.benchmarks.speed.workspace import build_floor_row


def test_failing_command_is_reported_and_others_still_run(tmp_path):
    succeeding, failing = (
        (sys.executable, "-c", "open('out', 'x')"),
        (sys.executable, "-c", "raise SystemExit('injected failure')"),
    )
    results = measure_commands([failing, succeeding, succeeding], tmp_path / "out", run_count=2)
    assert results[failing].failure == "exit 1, injected failure"
    assert (results[succeeding].failure, len(results[succeeding].seconds)) == ("", 2)


def test_floor_writes_as_many_bytes_as_its_command(tmp_path):
    command = (sys.executable, "-c", "open('out', 'wb').write(bytes(1_500_000))")
    row = build_floor_row("", command, [__file__])
    floor = measure_commands([row.command, row.baseline], tmp_path / "out", run_count=1)[row.baseline]
    assert (floor.failure, floor.output_bytes) == ("", 1_500_000)


def test_run_prints_selected_rows_and_caches_only_inputs(tmp_path):
    options = ["core", "--only", "threshold", "--shrink", "128", "--runs", "1", "--cache", tmp_path]
    command = [sys.executable, "-m", "tests.benchmarks.speed", *options]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    assert [line.split("|")[1].strip() for line in output.splitlines() if "|" in line] == [
        "",
        "---",
        "threshold",
    ] * 2
    assert {path.name for path in tmp_path.iterdir()} == {
        "uint16-64-1",
        "rgb-64-1",
        "bands6-64-1",
        "volume-64-2",
        "spectral-64-2",
    }
