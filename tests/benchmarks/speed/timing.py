"""Measurement of the wall time and peak memory of commands.

A child's peak memory starts at its parent's, so this process imports nothing large.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field

# An installed program has its bytecode cached.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
# A command stops after SLOW_RUN_COUNT runs if each took longer than SLOW_RUN_SECONDS.
SLOW_RUN_COUNT = 2
SLOW_RUN_SECONDS = 10


@dataclass(frozen=True)
class OutputSize:
    """An argument that is replaced by the number of bytes that `command`, which runs earlier, wrote."""

    command: tuple


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    output_bytes: int = 0
    failure: str = ""


def measure_commands(commands, directory, run_count):
    """Return a `Result` for each distinct command. The runs are interleaved, each in an empty `directory`."""
    results = {command: Result() for command in commands}
    for run_index in range(run_count):
        for command, result in results.items():
            if result.failure or (run_index >= SLOW_RUN_COUNT and min(result.seconds) > SLOW_RUN_SECONDS):
                continue
            arguments = [
                str(results[argument.command].output_bytes) if isinstance(argument, OutputSize) else argument
                for argument in command
            ]
            record_run(arguments, directory, result)
    return results


def record_run(command, directory, result):
    """Run `command` once in the new `directory`, and add its measurements to `result`."""
    directory.mkdir()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=directory, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        result.seconds.append(time.perf_counter() - start)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        last_line = log.read().strip().rpartition("\n")[2]
    result.peak_bytes = max(result.peak_bytes, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    result.output_bytes = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    if process.returncode:
        result.failure = f"exit {process.returncode}, {last_line[:120].replace('|', ' ')}"
    # Deleted immediately, so that the next run does not wait for this output's write-back.
    shutil.rmtree(directory)
