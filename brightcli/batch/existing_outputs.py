"""Decides which existing files a job may replace, and which its outputs make obsolete."""

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from brightcli.batch.output_names import JOINT_REPORT_NAME, get_report_path
from brightcli.commands.context import Item
from brightcli.commands.roles import MemberFile, Output, OutputKey
from brightcli.errors import BrightcliError
from brightcli.formats import is_image_name
from brightcli.reports.report import Report, Results
from brightcli.reports.serialization import read_report

_CHECKSUM_CHUNK_BYTES = 1 << 20
# GDAL prefers the statistics, overviews and mask in these files to the image's own content.
_GDAL_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".ovr.aux.xml", ".msk", ".msk.ovr", ".msk.aux.xml")


def compute_checksums(paths: Mapping[OutputKey, Path]) -> dict[str, str]:
    """Return the `checksums` of a report: those of the existing `paths` but the report and the stamp."""
    return {
        str(key): _compute_checksum(path)
        for key, path in paths.items()
        if key not in (Output.REPORT, Output.STAMP) and path.exists()
    }


def list_report_paths(item: Item) -> list[Path]:
    """Return the paths at which this or an earlier run may write the report of `item`."""
    paths = [item.outputs[Output.REPORT]] if Output.REPORT in item.outputs else []
    for key, path in item.outputs.items():
        if key is Output.MAIN:
            paths.append(get_report_path(path))
        elif isinstance(key, MemberFile) and key.role is Output.MAIN:
            paths.append(path.parent / JOINT_REPORT_NAME)
    return list(dict.fromkeys(paths))


def require_replaceable_outputs(item: Item, command: str) -> None:
    """Raise `BrightcliError` unless `command` wrote each existing output, and it is unmodified since."""
    existing_paths = {
        key: path for key, path in item.outputs.items() if key is not Output.STAMP and os.path.lexists(path)
    }
    if not existing_paths:
        return
    reports = {path: report for path in list_report_paths(item) if (report := read_report(path, Results))}
    for key, path in existing_paths.items():
        cause = "exists, and no brightcli report of this item lists it"
        for report_path, report in reports.items():
            if not _is_listed(key, path, report, report_path):
                continue
            if report.command != command:
                cause = f"is an output of brightcli {report.command}"
            elif key is Output.REPORT or is_unmodified(key, path, report, report_path):
                break
            elif report.checksums:
                cause = "was modified after brightcli wrote it"
            else:
                cause = f"may have been modified, since its timestamp differs from that of {report_path}"
        else:
            raise BrightcliError(f"{cause}; move it, or specify --overwrite", str(path))


def is_unmodified(key: OutputKey, path: Path, report: Report[Any], report_path: Path) -> bool:
    """Return whether the output `path` is the file that was written with `report`.

    Without checksums, the evidence is that a transaction gives all its files one mtime.
    """
    with suppress(OSError):
        if report.checksums:
            return report.checksums.get(str(key)) == _compute_checksum(path)
        return path.stat().st_mtime_ns == report_path.stat().st_mtime_ns
    return False


def find_obsolete_paths(item: Item) -> list[Path]:
    """Return the GDAL sidecars and the reports that describe the files that the job replaces."""
    image_paths = [path for path in item.outputs.values() if is_image_name(path)]
    report_paths = {*list_report_paths(item), *map(get_report_path, image_paths)} - {*item.outputs.values()}
    candidates = [*_iter_gdal_sidecars(image_paths)]
    for report_path in sorted(filter(Path.is_file, report_paths)):
        report = read_report(report_path, Results)
        if report and not {*map(os.path.basename, report.outputs.values())}.isdisjoint(
            path.name for path in image_paths
        ):
            candidates.append(report_path)
    if not candidates:
        return []
    used_paths = set(map(os.path.realpath, [*item.list_input_files(), *item.outputs.values()]))
    return [path for path in candidates if os.path.realpath(path) not in used_paths]


def _iter_gdal_sidecars(image_paths: list[Path]) -> Iterator[Path]:
    paths = (Path(f"{path}{suffix}") for path in image_paths for suffix in _GDAL_SIDECAR_SUFFIXES)
    return filter(Path.is_file, paths)


def _is_listed(key: OutputKey, path: Path, report: Report[Any], report_path: Path) -> bool:
    """Return whether `report` gives `path` for `key`, or did before both were moved or copied together."""
    listed_path = report.outputs.get(str(key))
    if listed_path is None:
        return False
    paths = [listed_path]
    with suppress(ValueError):  # on different drives
        original_directory = os.path.dirname(os.path.abspath(report.outputs.get(Output.REPORT, report_path)))
        moved_path = report_path.parent / os.path.relpath(listed_path, original_directory)
        paths.append(os.path.normpath(moved_path))
    return os.path.realpath(path) in map(os.path.realpath, paths)


def _compute_checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
        return f"{file.tell()}:{checksum:08x}"
