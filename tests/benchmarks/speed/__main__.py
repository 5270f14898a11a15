"""Whole-process time and peak memory of brightcli, as Markdown tables: `python -m tests.benchmarks.speed`.

Times are the fastest of interleaved runs. The floor is a Python process that imports NumPy and tifffile,
streams the same inputs through one 1 MiB buffer, decoding compressed ones, and writes as many bytes as the
command wrote. Memory is the peak resident size of the largest process.
"""

import argparse
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.speed.groups import DEFAULT_GROUPS, GROUPS
from tests.benchmarks.speed.timing import measure_commands
from tests.benchmarks.speed.workspace import BRIGHTCLI, Workspace

MAX_STREAMED_MIB = 256


def parse_arguments():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "brightcli-speed"
    listing = "\n".join(f"  {name:<14}{group.__doc__}" for name, group in GROUPS.items())
    parser = argparse.ArgumentParser(
        "python -m tests.benchmarks.speed",
        description=__doc__,
        epilog=f"groups:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "groups", nargs="*", help=f"any of those below, or all (default: {' '.join(DEFAULT_GROUPS)})"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="time only the rows whose label matches")
    parser.add_argument(
        "--runs",
        type=int,
        default=5,
        help="runs of each command; at most 2 if each takes over 10 s (default: 5)",
    )
    parser.add_argument(
        "--shrink", type=int, default=1, metavar="N", help="divide sides and batch sizes by N"
    )
    parser.add_argument(
        "--cache", type=Path, default=cache, help=f"the directory of cached inputs (default: {cache})"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - {*GROUPS, "all"}:
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if min(arguments.runs, arguments.shrink) < 1:
        parser.error("--runs and --shrink must be at least 1")
    return arguments


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model[1] if model else platform.machine()
    core_count = os.process_cpu_count()
    return f"{processor}, {core_count} cores, {platform.system()}, Python {platform.python_version()}"


def format_row(row, results):
    result, baseline = results[row.command], results.get(row.baseline)
    if result.failure:
        return [row.label, f"failed: {result.failure}", *[""] * 6]
    seconds, peak_mib = min(result.seconds), result.peak_bytes / 2**20
    comparison = [""] * 4
    if baseline and baseline.failure:
        comparison[0] = f"failed: {baseline.failure}"
    elif baseline:
        ratio = seconds / min(baseline.seconds)
        comparison = [
            f"{min(baseline.seconds):.3f}",
            f"{baseline.peak_bytes / 2**20:.0f}",
            f"{ratio:.2f}",
            f"{row.target:.3g}{' (missed)' if ratio > row.target else ''}" if row.target else "",
        ]
    memory = f"{peak_mib:.0f}{' (missed)' if row.streamed and peak_mib > MAX_STREAMED_MIB else ''}"
    return [row.label, f"{seconds:.3f}", memory, *comparison, str(len(result.seconds))]


def print_table(table, rows, results):
    header = [
        "",
        "seconds",
        "peak MiB",
        f"{table.baseline}, s",
        f"{table.baseline}, MiB",
        "ratio",
        "target",
        "runs",
    ]
    body = [format_row(row, results) for row in rows]
    nonempty_columns = [column for column in range(len(header)) if any(cells[column] for cells in body)]
    print(f"\n### {table.title}\n")
    for cells in (header, ["---", *["---:"] * (len(header) - 1)], *body):
        print("| " + " | ".join(cells[column] for column in nonempty_columns) + " |", flush=True)


def main():
    arguments = parse_arguments()
    names = GROUPS if "all" in arguments.groups else arguments.groups or DEFAULT_GROUPS
    arguments.cache.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    failed = False
    with tempfile.TemporaryDirectory(prefix="run-", dir=arguments.cache) as temporary_directory:
        workspace = Workspace(
            arguments.cache.resolve(), Path(temporary_directory).resolve(), arguments.shrink
        )
        for table in (table for name in names for table in GROUPS[name](workspace)):
            rows = [row for row in table.rows if re.search(arguments.only, row.label)]
            commands = [command for row in rows for command in (row.command, row.baseline) if command]
            if rows:
                results = measure_commands(commands, workspace.temporary_directory / "out", arguments.runs)
                print_table(table, rows, results)
                # Another tool's failure is a result, not an error of the benchmark.
                failed |= any(
                    result.failure for command, result in results.items() if command[0] == BRIGHTCLI
                )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
