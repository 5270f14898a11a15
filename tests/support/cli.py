"""Running brightcli as a user does, on small pairs with a ground-truth square."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile

from brightcli.cli.app import run

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def create_in_process_runner(capfd):
    """Return a function that runs a command line in this process and returns its `CommandResult`."""

    def run_command(line, *extra_arguments):
        capfd.readouterr()
        status = run([*line.split(), *map(str, extra_arguments)])
        return CommandResult(status, *capfd.readouterr())

    return run_command


def run_in_subprocess(line, prelude="", **options):
    """Run a command line in a new process, after the Python code `prelude`, which can inject a failure."""
    script = f"{prelude}\nfrom brightcli.cli import main\nmain()"
    command = [sys.executable, "-c", script, *line.split()]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)
    return CommandResult(process.returncode, process.stdout, process.stderr)


def create_signal_prelude(name, item=""):
    """Return a prelude that sends the signal `name` once the map's pixels are in the temporary file."""
    return f"""
import os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell job ignores it.
from brightcli.commands import map_output
measure_map = map_output.measure_map
def send_signal_and_measure_map(p_value_map, *arguments):
    if {item!r} in p_value_map.source.name:
        os.kill(os.getpid(), signal.{name})
    return measure_map(p_value_map, *arguments)
map_output.measure_map = send_signal_and_measure_map
"""


def generate_pair(seed=0, side=8, shape=(64, 80)):
    """Return (before, after): a gamma curve relates them, but for a bright square at y 20, x 30."""
    rng = np.random.default_rng(seed)
    scene = 2000 + 1500 * np.sin(np.indices(shape)[-1] / 7) * np.cos(np.indices(shape)[-2] / 9)
    before, after = scene + rng.normal(0, 10, shape), 30 * scene**0.6 + rng.normal(0, 10, shape)
    after[..., 20 : 20 + side, 30 : 30 + side] += 900
    return before.astype(np.uint16), after.astype(np.uint16)


def write_pair_directories(sides):
    """Write before/NAME.tif and after/NAME.tif for each name and square side length in `sides`."""
    for seed, (name, side) in enumerate(sides.items()):
        for directory, image in zip(("before", "after"), generate_pair(seed, side), strict=True):
            Path(directory).mkdir(exist_ok=True)
            tifffile.imwrite(Path(directory, f"{name}.tif"), image)


def parse_strict_json(text):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=reject_constant)


def read_report(output):
    return parse_strict_json(Path(f"{output}.json").read_text())


def read_directory_tree(directory="."):
    """Return the content of every file under `directory`, including hidden files, by path."""
    return {str(path): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
