"""Terminal output. Rich is imported only if the stream is a terminal."""

import sys
import time
from typing import TYPE_CHECKING, Literal, Self

from brightcli.reports.text import Summary, escape_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress

EXIT_SUCCESS, EXIT_GATE_FAILED, EXIT_ERROR = 0, 1, 2
# A run that ends sooner shows no progress bar.
PROGRESS_DELAY_SECONDS = 0.4
PROGRESS_REFRESH_SECONDS = 0.1

type Severity = Literal["warning", "rejected", "error"]


def print_line(text: str) -> None:
    """Print `text` on stdout, escaping what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def print_summary(summary: Summary) -> None:
    """Print `summary` on stdout, with its rows in two aligned columns."""
    if not sys.stdout.isatty():
        width = max((len(label) for label, _ in summary.rows), default=0)
        lines = [summary.headline, *(f"  {label:{width}}  {value}" for label, value in summary.rows)]
        print_line("\n".join(map(escape_control_characters, lines)))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    table.add_column(style="cyan", overflow="fold")
    table.add_column(overflow="fold")
    for row in summary.rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    Console().print(Text(escape_control_characters(summary.headline), "bold"), table)


def print_error(message: str) -> None:
    """Print "error: message" on stderr."""
    print_diagnostic("error", message)


def print_warning(message: str) -> None:
    """Print "warning: message" on stderr."""
    print_diagnostic("warning", message)


def print_diagnostic(severity: Severity, message: str) -> None:
    """Print "severity: message" on stderr as one line."""
    if not sys.stderr.isatty():
        print(f"{severity}: {escape_control_characters(message)}", file=sys.stderr, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    label = Text(f"{severity}: ", "bold yellow" if severity == "warning" else "bold red")
    Console(stderr=True).print(Text.assemble(label, escape_control_characters(message)), soft_wrap=True)


class ProgressBar:
    """A progress bar on stderr, if that is a terminal. It starts no thread, so workers can be forked.

    With `show_count`, it shows the completed and total counts instead of a percentage.
    """

    def __init__(self, *, enabled: bool, show_count: bool = False) -> None:
        self._enabled = enabled and sys.stderr.isatty()
        self._show_count = show_count
        self._next_refresh_time = time.monotonic() + PROGRESS_DELAY_SECONDS
        self._progress: Progress | None = None
        self._label = ""
        self._completed_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.clear()

    def clear(self) -> None:
        """Erase the bar until the next update, so that other output can be printed."""
        if self._progress:
            self._progress.stop()

    def update(self, label: str, completed_count: int, total_count: int) -> None:
        """Redraw the bar if a refresh is due. A new label or a lower count restarts the time estimate."""
        if not self._enabled or time.monotonic() < self._next_refresh_time:
            return
        progress = self._progress = self._progress or self._create_progress()
        task_id = progress.task_ids[0]
        if label != self._label or completed_count < self._completed_count:
            progress.reset(task_id, total=total_count, completed=completed_count, description=label)
        progress.update(task_id, total=total_count, completed=completed_count)
        progress.start()
        progress.refresh()
        self._label, self._completed_count = label, completed_count
        self._next_refresh_time = time.monotonic() + PROGRESS_REFRESH_SECONDS

    def _create_progress(self) -> Progress:
        from rich import progress as rich_progress
        from rich.console import Console

        progress = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.MofNCompleteColumn() if self._show_count else rich_progress.TaskProgressColumn(),
            rich_progress.TimeRemainingColumn(),
            rich_progress.TextColumn("remaining"),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        progress.add_task("")
        return progress
