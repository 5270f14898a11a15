"""Revokes the records of an earlier pass, so that none outlives a run that failed."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from brightcli.batch.output_names import NAME_PLACEHOLDER
from brightcli.batch.transaction import OutputTransaction
from brightcli.errors import BrightcliError
from brightcli.reports.serialization import read_json, write_document

REVOKED_VERDICT = "a later run failed, so this result may be outdated"


def remove_stamp(path: Path | None) -> None:
    """Remove the stamp `path` if it exists.

    Raises:
        BrightcliError: The file is not empty, so it is not a stamp.
    """
    if path and path.is_file():
        if byte_count := path.stat().st_size:
            raise BrightcliError(
                f"expected an empty or nonexistent file, found {byte_count} bytes; specify another path",
                f"--stamp {path}",
            )
        path.unlink(missing_ok=True)


def revoke_passes(stamp_paths: Iterable[Path], report_paths: Iterable[Path]) -> None:
    """Remove the stamps, and set `passed` to false in those of the reports in which it is true.

    A report is not removed, since it records which outputs a batch may replace. Errors are ignored,
    because the caller is already reporting one.
    """
    for path in stamp_paths:
        with suppress(BrightcliError, OSError):
            remove_stamp(path)
    for path in report_paths:
        with suppress(OSError, ValueError):
            _replace_gate_result(path, {"passed": True}, {"passed": False, "verdict": REVOKED_VERDICT})


def remove_passed_summaries(summary_paths: Iterable[Path], protected_paths: Iterable[Path]) -> None:
    """Remove each `--summary` file in which an item passed its gate, unless it is one of `protected_paths`.

    Errors are ignored, as in `revoke_passes`.
    """
    protected_real_paths = set(map(os.path.realpath, protected_paths))
    for path in summary_paths:
        from brightcli.batch.summaries import has_passed_item

        with suppress(OSError, ValueError):
            if (
                path.is_file()
                and os.path.realpath(path) not in protected_real_paths
                and has_passed_item(path)
            ):
                path.unlink()


def restore_pass(report_path: Path) -> None:
    """Undo the revocation of the report in `report_path`, whose outputs have proved to be up to date."""
    _replace_gate_result(report_path, {"verdict": REVOKED_VERDICT}, {"passed": True, "verdict": None})


def find_matching_paths(template: str, suffix_pattern: str = "") -> Iterator[Path]:
    """Yield the existing paths that equal `template` for any item name, followed by a glob pattern."""
    pattern = glob.escape(template).replace(NAME_PLACEHOLDER, "*") + suffix_pattern
    return map(Path, glob.iglob(pattern))


def _replace_gate_result(path: Path, expected: dict[str, object], replacement: dict[str, object]) -> None:
    """Update the report in `path` with `replacement` if it has the keys and values of `expected`."""
    document = read_json(path) if path.is_file() else None
    if not (
        isinstance(document, dict) and "fingerprint" in document and expected.items() <= document.items()
    ):
        return
    stat_result = path.stat()
    with OutputTransaction({path: path}) as transaction:
        write_document(transaction.temporary_paths[path], document | replacement)
    with suppress(OSError):  # Make must not take the report for a new one
        os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
