"""The identity and the modification state of files."""

import os
from collections.abc import Iterable
from pathlib import Path

from brightcli.errors import BrightcliError

type FileState = tuple[int, int, int] | None


def get_file_state(path: Path) -> FileState:
    """Return the size, mtime and ctime of `path`, or None if they cannot be read."""
    try:
        stat_result = path.stat()
    except OSError:
        return None
    return stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns


def check_collisions(input_paths: Iterable[Path], output_paths: Iterable[Path]) -> None:
    """Raise `BrightcliError` if an output is an input, by any path or link, or two outputs are one file."""
    inputs_by_identity = {_get_file_identity(path): str(path) for path in input_paths}
    resolved_outputs: set[str] = set()
    for path in output_paths:
        if input_path := inputs_by_identity.get(_get_file_identity(path)):
            raise BrightcliError(
                f"writing it would replace the input {input_path}; specify another path", str(path)
            )
        resolved_path = os.path.normcase(os.path.realpath(path))
        if resolved_path in resolved_outputs:
            raise BrightcliError("two outputs resolve to this file; specify a path for each", str(path))
        resolved_outputs.add(resolved_path)


def _get_file_identity(path: Path) -> tuple[int, int] | str:
    try:
        stat_result = path.stat()
    except OSError:
        return os.path.realpath(path)
    # Some Windows shares report 0 as the inode of every file.
    return (stat_result.st_dev, stat_result.st_ino) if stat_result.st_ino else os.path.realpath(path)
