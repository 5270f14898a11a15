"""Executes a parsed command line: plans and runs the jobs, prints the results, selects the exit status."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from brightcli.batch.executors import run_plan
from brightcli.batch.job import JobResult
from brightcli.batch.planner import Plan, Request, plan_item_jobs
from brightcli.batch.revocation import remove_stamp
from brightcli.cli import console
from brightcli.cli.options import CommonOptions
from brightcli.commands.base import Task
from brightcli.commands.context import FileSettings
from brightcli.commands.exclusion import ExclusionRule
from brightcli.commands.input_names import parse_input_name
from brightcli.commands.roles import Input, InputKey, Output, create_repeated_key
from brightcli.errors import ParameterError, require
from brightcli.formats import configure_libraries
from brightcli.reports.formatters import create_formatter
from brightcli.reports.report import FailureReport
from brightcli.reports.serialization import format_json, serialize_report
from brightcli.reports.text import Summary, format_count

MAX_CORE_COUNT = 1024
# The final summary of a longer batch has only the totals.
MAX_LISTED_ITEM_COUNT = 20


def execute_task(
    task: Task,
    inputs: Mapping[InputKey, Sequence[Path]],
    options: CommonOptions,
    auxiliary_outputs: Mapping[Output, Path | None] | None = None,
    *,
    create_plan: Callable[[Request], Plan] = plan_item_jobs,
) -> int:
    """Run `task` on each item, and return the exit status.

    Args:
        task: The command and its settings.
        inputs: Every input that the task accepts, other than the mask, with the paths given for it.
        options: The options that all commands have.
        auxiliary_outputs: The command's own optional outputs; None for one that was not requested.
        create_plan: Groups the files into jobs.

    Raises:
        BrightcliError: The request is invalid. An error in one job only sets the exit status.
    """
    require(
        options.jobs is None or 1 <= options.jobs <= MAX_CORE_COUNT,
        f"--jobs must be between 1 and {MAX_CORE_COUNT}, got {options.jobs}",
    )
    configure_libraries()
    output_paths = {Output.REPORT: options.report, Output.FIGURE: options.figure, **(auxiliary_outputs or {})}
    request = Request(
        task=task,
        inputs={**inputs, **_get_mask_inputs(options)},
        output=options.output,
        auxiliary_outputs={role: path for role, path in output_paths.items() if path},
        file_settings=FileSettings(
            _parse_nodata(options.nodata), options.axes, options.ignore_grid, options.compress
        ),
        write_report=not options.no_report,
        manifest_path=options.pairs,
        output_format=options.format,
        update=options.update,
        overwrite=options.overwrite,
        is_gated=options.is_gated,
        summary_paths=options.summary or (),
    )
    return _execute_plan(request, create_plan(request), options)


def _get_mask_inputs(options: CommonOptions) -> dict[InputKey, Sequence[Path]]:
    """Return one input for each `--mask` and `--exclude`, whose rules are validated."""
    inputs: dict[InputKey, Sequence[Path]] = {Input.MASK: [], Input.EXCLUDE: []}
    for number, path in enumerate(options.mask or (), 1):
        inputs[create_repeated_key(Input.MASK, number)] = [path]
    for number, name in enumerate(options.exclude or (), 1):
        ExclusionRule.parse(parse_input_name(name).rule)
        inputs[create_repeated_key(Input.EXCLUDE, number)] = [Path(name)]
    return inputs


def _parse_nodata(text: str | None) -> float | Literal["none"] | None:
    if text is None:
        return None
    try:
        return "none" if text.lower() == "none" else float(text)
    except ValueError:
        raise ParameterError(f"--nodata must be a number, nan or none, got {text!r}") from None


def _execute_plan(request: Request, plan: Plan, options: CommonOptions) -> int:
    if not gc.isenabled():  # the objects created at start-up live until exit, so collection skips them
        gc.freeze()
        gc.enable()
    remove_stamp(plan.stamp_path)
    with ExitStack() as resources:
        progress_bar = resources.enter_context(
            console.ProgressBar(enabled=not options.quiet, show_count=plan.job_count > 1)
        )
        reporter = _BatchReporter(request.task.command, plan, options, progress_bar)
        summary_writer = None
        if request.summary_paths:
            from brightcli.batch.summaries import SummaryWriter

            summary_writer = SummaryWriter(request.summary_paths, plan.manifest_cells, resources)
        results = run_plan(plan, options.jobs, options.scheduler, progress_bar.update, console.print_warning)
        for result in resources.enter_context(closing(results)):
            reporter.add_result(result)
            if summary_writer:
                summary_writer.add_result(result)
        if summary_writer:
            summary_writer.write_files(reporter.format_totals())
    if plan.stamp_path and reporter.exit_status == console.EXIT_SUCCESS:
        plan.stamp_path.touch()
    if plan.is_batch and not (options.quiet or options.json):
        reporter.print_totals()
    return reporter.exit_status


class _BatchReporter:
    """Prints each result as it arrives, and counts the results by status."""

    def __init__(
        self, command: str, plan: Plan, options: CommonOptions, progress_bar: console.ProgressBar
    ) -> None:
        self._command = command
        self._plan = plan
        self._options = options
        self._progress_bar = progress_bar
        self._counts = Counter(done=0, skipped=0, failed=0)
        self._warning_hashes: set[int] = set()
        self._item_rows: list[tuple[str, str]] = []

    @property
    def exit_status(self) -> int:
        if self._counts["failed"]:
            return console.EXIT_ERROR
        return console.EXIT_GATE_FAILED if self._counts["rejected"] else console.EXIT_SUCCESS

    def add_result(self, result: JobResult) -> None:
        self._counts[result.status] += 1
        diagnostics = list(self._iter_diagnostics(result))
        if diagnostics or self._options.json or not self._plan.is_batch:
            self._progress_bar.clear()
        for severity, text in diagnostics:
            if severity == "rejected":
                self._counts["rejected"] += 1
            names_item = f"{result.name}." in text or (
                severity == "warning" and _is_file_warning(text, result)
            )
            prefix = f"{result.name}: " if self._plan.is_batch and not names_item else ""
            console.print_diagnostic(severity, prefix + text)
        if self._plan.is_batch:
            self._report_batch_item(result)
        else:
            self._report_single_item(result)

    def format_totals(self) -> Summary:
        location = f" in {self._options.output}" if self._options.output else ""
        return Summary(
            f"{self._command}: {format_count(self._plan.job_count, 'item')}{location}",
            [(label, f"{count:,}") for label, count in self._counts.items()],
        )

    def print_totals(self) -> None:
        headline, rows = self.format_totals()
        console.print_summary(Summary(headline, self._item_rows + rows))

    def _report_batch_item(self, result: JobResult) -> None:
        report = result.report
        if self._options.json:
            console.print_line(format_json(serialize_report(report) | {"status": result.status}))
        elif self._plan.job_count <= MAX_LISTED_ITEM_COUNT:
            if isinstance(report, FailureReport):
                self._item_rows.append((result.name, "failed"))
            else:
                self._item_rows.append((result.name, create_formatter(report).format_summary().headline))

    def _report_single_item(self, result: JobResult) -> None:
        report = result.report
        if isinstance(report, FailureReport):
            return
        if self._options.json:
            console.print_line(format_json(serialize_report(report)))
        elif not self._options.quiet:
            headline, rows = create_formatter(report).format_summary()
            if report.output:
                rows = [*rows, ("wrote" if result.status == "done" else "up to date", report.output)]
            console.print_summary(Summary(headline, rows))

    def _iter_diagnostics(self, result: JobResult) -> Iterator[tuple[console.Severity, str]]:
        """Yield the messages of `result`. A warning about a file is given once for all items."""
        report = result.report
        for warning in report.warnings:
            if _is_file_warning(warning, result):
                if hash(warning) in self._warning_hashes:
                    continue
                self._warning_hashes.add(hash(warning))
            yield "warning", warning
        if isinstance(report, FailureReport):
            yield "error", report.error
        elif verdict := report.results.get_gate().verdict:
            yield "rejected", verdict


def _is_file_warning(warning: str, result: JobResult) -> bool:
    return warning.startswith(tuple(result.report.inputs.values()))
