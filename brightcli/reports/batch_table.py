"""The items of a batch, buffered on disk until the CSV table or the HTML page is written."""

import csv
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from brightcli.reports.formatters import create_formatter
from brightcli.reports.report import FailureReport, Report
from brightcli.reports.serialization import convert_to_json_types
from brightcli.reports.text import Summary, escape_control_characters

# A spreadsheet evaluates a cell that starts with one of these.
FORMULA_PREFIXES = ("=", "+", "-", "@")


class BatchEntry(NamedTuple):
    """One item, formatted for the table and the page.

    Attributes:
        cells: Its values in the table, by column.
        notes: Its warnings, or its error.
        passed: The result of its gate; None without one.
        thumbnails: Pairs of caption and PNG data.
        manifest_cells: Its text in those columns of the manifest that name no input, by heading.
    """

    name: str
    status: str
    cells: dict[str, object]
    notes: Sequence[str]
    summary: Summary
    change_score: float = 0
    passed: bool | None = None
    thumbnails: Sequence[tuple[str, bytes]] = ()
    manifest_cells: Mapping[str, str] = {}


def create_batch_entry(
    name: str, status: str, report: Report[Any] | FailureReport, thumbnails: Sequence[tuple[str, bytes]]
) -> BatchEntry:
    """Return the entry of one item. That of a failed item has only its inputs and its error."""
    cells: dict[str, object] = {**report.inputs, "output": report.output}
    if isinstance(report, FailureReport):
        return BatchEntry(name, status, cells, [report.error], Summary("", []))
    formatter = create_formatter(report)
    return BatchEntry(
        name=name,
        status=status,
        cells=cells | formatter.format_table_row(),
        notes=report.warnings,
        summary=formatter.format_summary(),
        change_score=formatter.compute_change_score(),
        passed=report.results.get_gate().passed,
        thumbnails=thumbnails,
    )


class _IndexEntry(NamedTuple):
    """The sort key of an entry on the page, and its position in the buffer file."""

    succeeded: bool
    negative_change_score: float
    file_offset: int


class BatchTable:
    """Stores entries in `buffer_file`, an empty temporary file. Add all entries before reading any."""

    def __init__(self, buffer_file: IO[bytes]) -> None:
        self._buffer_file = buffer_file
        self._index: list[_IndexEntry] = []
        self._columns: dict[str, None] = {}
        self._manifest_headings: dict[str, None] = {}

    def add_entry(self, entry: BatchEntry) -> None:
        """Append `entry`, and any of its columns that the table lacks."""
        self._index.append(
            _IndexEntry(entry.status != "failed", -entry.change_score, self._buffer_file.tell())
        )
        self._columns.update(dict.fromkeys(entry.cells))
        self._manifest_headings.update(dict.fromkeys(entry.manifest_cells))
        pickle.dump(entry, self._buffer_file)

    def iter_by_change_score(self) -> Iterator[BatchEntry]:
        """Yield the failed entries, then the others by descending change score."""
        return self._read_entries(sorted(self._index))

    def write_csv(self, path: Path) -> None:
        """Write one row for each entry, in the order in which they were added."""
        headings = ["name", "status", *self._columns, "notes"]
        for heading in self._manifest_headings:
            while heading in headings:
                heading = f"pairs_{heading}"
            headings.append(heading)
        with path.open("w", encoding="utf-8", newline="") as file:
            # Quoted if needed, since a spreadsheet may also split at a semicolon.
            is_plain = not any(";" in heading for heading in headings)
            quoting: Any = csv.QUOTE_MINIMAL if is_plain else csv.QUOTE_ALL
            csv.writer(file, lineterminator="\n", quoting=quoting).writerow(map(_escape_csv_cell, headings))
            writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
            for entry in self._read_entries(self._index):
                row = [entry.name, entry.status, *map(entry.cells.get, self._columns), "; ".join(entry.notes)]
                row += map(entry.manifest_cells.get, self._manifest_headings)
                writer.writerow(map(_escape_csv_cell, convert_to_json_types(row)))

    def _read_entries(self, index: Iterable[_IndexEntry]) -> Iterator[BatchEntry]:
        for index_entry in index:
            self._buffer_file.seek(index_entry.file_offset)
            yield pickle.load(self._buffer_file)


def has_passed_row(path: Path) -> bool:
    """Return whether `path` has the columns that `BatchTable.write_csv` writes, and a row that passed."""
    with path.open(encoding="utf-8", newline="") as file, suppress(csv.Error):
        rows = csv.DictReader(file)
        has_columns = {"name", "status", "output", "passed", "notes"} <= set(rows.fieldnames or ())
        return has_columns and any(row["passed"] == "true" for row in rows)
    return False


def _escape_csv_cell(cell: object) -> object:
    if isinstance(cell, bool):
        return str(cell).lower()
    if not isinstance(cell, str):
        return cell
    prefix = "'" if cell.lstrip().startswith(FORMULA_PREFIXES) else ""
    return prefix + escape_control_characters(cell)
