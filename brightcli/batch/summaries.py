"""Writes the `--summary` files of a batch: its CSV table and its HTML page."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from brightcli.batch.job import JobResult
from brightcli.batch.transaction import OutputTransaction
from brightcli.reports.batch_table import BatchTable, create_batch_entry, has_passed_row
from brightcli.reports.html import has_passed_badge, write_batch_page
from brightcli.reports.text import Summary


class SummaryWriter:
    """Collects the results of a batch. `paths` are committed when `resources` closes without an error.

    `manifest_cells` has, by item name, the cells of the manifest's other columns.
    """

    def __init__(
        self, paths: Sequence[Path], manifest_cells: Mapping[str, Mapping[str, str]], resources: ExitStack
    ) -> None:
        self._manifest_cells = manifest_cells
        self._transaction = resources.enter_context(OutputTransaction({path: path for path in paths}))
        buffer_file = resources.enter_context(tempfile.TemporaryFile(dir=paths[0].parent))  # noqa: SIM115
        self._table = BatchTable(buffer_file)

    def add_result(self, result: JobResult) -> None:
        """Append the entry of one item, or one for each member of a joint job."""
        for member in result.members or [result]:
            entry = create_batch_entry(member.name, member.status, member.report, member.thumbnails)
            self._table.add_entry(entry._replace(manifest_cells=self._manifest_cells.get(member.name, {})))

    def write_files(self, totals: Summary) -> None:
        """Write each file in the format of its suffix. `totals` is the header of a page."""
        for final_path, temporary_path in self._transaction.temporary_paths.items():
            if _is_table(final_path):
                self._table.write_csv(temporary_path)
            else:
                write_batch_page(temporary_path, totals, self._table.iter_by_change_score())


def has_passed_item(path: Path) -> bool:
    """Return whether `path` is a summary in which an item passed its gate."""
    return has_passed_row(path) if _is_table(path) else has_passed_badge(path)


def _is_table(path: Path) -> bool:
    return path.suffix.lower() == ".csv"
