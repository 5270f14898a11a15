"""Finds the stamps, reports and summaries of a command line that failed, even if it is not a valid one."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from brightcli.batch.revocation import find_matching_paths, remove_passed_summaries, revoke_passes


def revoke_requested_passes(arguments: Sequence[str]) -> None:
    """Revoke every stamp, report and summary at a path that `arguments` specify, for any item name."""
    # Typer's parser stops at the first error. This one skips unknown commands, options and values.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-q", action="store_true")  # for -qo PATH
    for names in (["-o", "--output"], ["--report"], ["--stamp"]):
        parser.add_argument(*names, nargs="?", default="", const="")
    parser.add_argument("--summary", action="append", nargs="?", default=[], const="")
    try:
        options, other_arguments = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        return
    report_paths: list[Path] = []
    if options.report:
        report_paths += find_matching_paths(options.report)
    elif options.output:
        report_paths += find_matching_paths(options.output, ".json")
        report_paths += find_matching_paths(options.output, f"{os.sep}*.json")
    revoke_passes(find_matching_paths(options.stamp), report_paths)
    # A summary is also a valid manifest, and an input is never removed.
    other_paths = [
        Path(part) for argument in other_arguments for part in (argument, argument.partition("=")[2])
    ]
    remove_passed_summaries(map(Path, options.summary), other_paths)
