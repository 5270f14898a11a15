"""The inputs of a benchmark run, and the commands that use them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.speed.timing import OutputSize

SPEED_DIRECTORY = Path(__file__).parent
BRIGHTCLI = shutil.which("brightcli", path=Path(sys.executable).parent) or "brightcli"


class Row(NamedTuple):
    """`target` is the maximum accepted ratio of `command`'s time to `baseline`'s.

    If `streamed`, the limit on peak memory applies to `command`.
    """

    label: str
    command: tuple
    baseline: tuple | None = None
    target: float | None = None
    streamed: bool = True


class Table(NamedTuple):
    title: str
    rows: list[Row]
    baseline: str = "floor"


def build_script_command(name, *arguments):
    return (sys.executable, SPEED_DIRECTORY / "programs" / f"{name}.py", *map(str, arguments))


def build_brightcli_command(operation, inputs, *options, output="out.tif"):
    return (BRIGHTCLI, operation, *inputs, "-o", output, *options)


def build_floor_row(label, command, inputs, **fields):
    """Return a row that compares `command` with the floor for the files `inputs`."""
    return Row(label, command, (*build_script_command("floor"), OutputSize(command), *inputs), **fields)


class Workspace:
    """Generated images persist in `cache`. What brightcli writes is temporary: it depends on the version."""

    def __init__(self, cache, temporary_directory, shrink):
        self.cache, self.temporary_directory, self.shrink = cache, temporary_directory, shrink

    def scale_side(self, nominal):
        return max(nominal // self.shrink, 64)

    def scale_count(self, nominal):
        return max(nominal // self.shrink, 2)

    def generate_files(self, kind, side, count=1):
        """Return the paths that programs/draw.py creates for `kind`, by stem. They are cached."""
        directory = self.cache / f"{kind}-{side}-{count}"
        if not directory.exists():
            print(f"generating {directory}", file=sys.stderr)
            partial_directory = self.temporary_directory / directory.name
            partial_directory.mkdir()
            subprocess.run(build_script_command("draw", kind, side, count), cwd=partial_directory, check=True)
            partial_directory.rename(directory)
            os.sync()
        return {path.name.partition(".")[0]: path for path in directory.iterdir()}

    def generate_pair(self, kind, side, count=1):
        files = self.generate_files(kind, side, count)
        return files["before"], files["after"]

    def prepare_output(self, name, operation, inputs, *options):
        """Return the path of the temporary output `name`, which an untimed command writes once."""
        path = self.temporary_directory / name
        if not path.exists():
            subprocess.run(
                build_brightcli_command(operation, inputs, *options, "-q", output=path), check=True
            )
            os.sync()
        return path

    def prepare_inputs(self, operation, kind, side, count=1):
        """Return the paths of a pair, or of its map if `operation` takes one."""
        pair = self.generate_pair(kind, side, count)
        if operation not in ("fuse", "threshold"):
            return pair
        return (self.prepare_output(f"map-{kind}-{side}-{count}.tif", "subtract", pair),)

    def build_row(
        self, operation, side, *options, kind="uint16", count=1, label=None, output="out.tif", **fields
    ):
        """Return a row that compares a command with its floor, which also reads the files in `options`."""
        inputs = self.prepare_inputs(operation, kind, side, count)
        input_paths = [*inputs, *(option for option in options if isinstance(option, Path))]
        label_parts = [
            operation,
            *(option.name if isinstance(option, Path) else option for option in options),
        ]
        command = build_brightcli_command(operation, inputs, *options, output=output)
        return build_floor_row(label or " ".join(label_parts), command, input_paths, **fields)
