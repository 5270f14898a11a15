"""The example pipeline, run by GNU Make."""

import os
import shutil
import subprocess

from tests.support.cli import ENVIRONMENT, ROOT


def test_example_makefile_rebuilds_only_outdated_and_failed_targets(tmp_path):
    shutil.copytree(ROOT / "sample_data", tmp_path / "sample_data")
    environment = {key: value for key, value in ENVIRONMENT.items() if not key.startswith(("MAKE", "MFLAGS"))}

    def run_make(*goals):
        line = ["make", "-f", ROOT / "docs/examples/Makefile", "-k", "-j4", *goals]
        process = subprocess.run(
            line, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        commands = [
            output_line.split()
            for output_line in process.stdout.splitlines()
            if output_line.startswith("brightcli")
        ]
        return process.returncode, sorted(
            words[words.index("-o") + 1].removeprefix("results/") for words in commands
        )

    status, built_targets = run_make()
    assert (status, len(built_targets)) == (2, 10)
    assert sorted(path.stem for path in tmp_path.glob("results/*.passed")) == [
        "board_1",
        "board_2",
        "board_4",
    ]
    assert run_make("measure") == (0, [])
    assert run_make() == (2, ["board_3_defects.png"])
    assert (tmp_path / "results/board_3_defects.png").exists()

    (tmp_path / "sample_data/boards/board_3.png").unlink()
    assert run_make() == (0, [])
    os.utime(tmp_path / "sample_data/head_after.tif")
    assert run_make() == (0, ["head_fused.tif", "head_map.tif", "head_mask.tif"])
    assert not list(tmp_path.glob("results/.*"))
