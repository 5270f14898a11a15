"""Runs one job, or loads its earlier report if the outputs are up to date."""

import math
import os
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from brightcli import __version__
from brightcli.batch.existing_outputs import (
    compute_checksums,
    find_obsolete_paths,
    is_unmodified,
    list_report_paths,
    require_replaceable_outputs,
)
from brightcli.batch.failures import describe_error
from brightcli.batch.job import Job, JobResult
from brightcli.batch.revocation import REVOKED_VERDICT, remove_stamp, restore_pass, revoke_passes
from brightcli.batch.transaction import OutputTransaction
from brightcli.blocks import get_runtime, use_runtime
from brightcli.commands.context import FileSettings, Item, JobContext
from brightcli.commands.roles import OVERLAY_ROLES, Input, MemberFile, Output, get_input_role
from brightcli.errors import BrightcliError
from brightcli.reports.formatters import create_formatter
from brightcli.reports.report import FailureReport, Report, Results
from brightcli.reports.serialization import read_report, write_report


def try_run_job(job: Job) -> JobResult:
    """Run or skip `job`. Any `Exception` becomes a failed result."""
    if job.error:
        return _fail_job(job, job.error)
    try:
        cached_report = None
        if job.update:
            with suppress(BrightcliError):  # running the job raises the same error
                cached_report = load_cached_report(job)
        result = JobResult(
            job.item.name, "skipped" if cached_report else "done", cached_report or run_job(job)
        )
        if job.member_names:
            return result._replace(members=[_select_member(job, result, name) for name in job.member_names])
        return _add_thumbnails(job, job.item, result)
    except Exception as error:
        return _fail_job(job, describe_error(error))


def handle_worker_exit(job: Job, cause: str) -> JobResult:
    """Remove the temporary files of a job whose worker exited, and return its failure."""
    # Entering a transaction removes the temporary files of an earlier one.
    with suppress(BrightcliError, OSError), OutputTransaction(job.item.outputs):
        pass
    return _fail_job(
        job, f"its worker exited ({cause}); if memory ran out, reduce --jobs and rerun with --update"
    )


def run_job(job: Job) -> Report[Results]:
    """Write all outputs of `job`, or none of them if an exception is raised."""
    item = job.item
    remove_stamp(item.outputs.get(Output.STAMP))
    # The report is renamed first, so that it lists any output that exists after a kill. The stamp is last.
    commit_order = sorted(
        item.outputs, key=lambda key: (key is not Output.REPORT, key is Output.STAMP, key is Output.MAIN)
    )
    # Intermediate data is stored beside the outputs, since the system's directory may be in memory.
    output_directory = next((path.parent for path in item.outputs.values()), None)
    with (
        OutputTransaction({key: item.outputs[key] for key in commit_order}) as transaction,
        use_runtime(replace(get_runtime(), temporary_directory=output_directory)),
        ExitStack() as resources,
    ):
        if job.is_batch and not job.overwrite:
            require_replaceable_outputs(item, job.task.command)
        context = JobContext(item, transaction.temporary_paths, resources)
        results = job.task.run(context)
        context.check_borders()
        report = Report(
            command=job.task.command,
            version=__version__,
            name=item.name,
            inputs=_format_paths(item.inputs),
            output=_format_main_output(item),
            outputs=_format_paths(item.outputs),
            settings=_describe_file_settings(item.file_settings),
            fingerprint=_compute_fingerprint(job, context),
            checksums=compute_checksums(transaction.temporary_paths) if job.is_batch else None,
            warnings=context.warnings,
            results=results,
        )
        if report_path := transaction.temporary_paths.get(Output.REPORT):
            write_report(report_path, report)
        stamp_path = transaction.temporary_paths.get(Output.STAMP)
        if stamp_path and results.get_gate().passed is not False:
            stamp_path.touch()
        transaction.remove_on_commit(find_obsolete_paths(item))
    return report


def load_cached_report(job: Job) -> Report[Results] | None:
    """Return the stored report if running `job` would reproduce its outputs, and restore its pass."""
    item = job.item
    report_path = item.outputs[Output.REPORT]
    report = read_report(report_path, job.task.results_type)
    if report is None or not _are_outputs_unmodified(item, report):
        return None
    with ExitStack() as resources:
        context = JobContext(item, {}, resources)
        for key in item.inputs:
            if key is not Input.COEFFICIENTS:  # opening an image records the state of its sidecar files
                is_overlay = get_input_role(key) in OVERLAY_ROLES
                context.open_input(key, is_overlay=is_overlay).close()
    if report.fingerprint != _compute_fingerprint(job, context):
        return None
    if report.results.get_gate().verdict == REVOKED_VERDICT:
        restore_pass(report_path)
        report = read_report(report_path, job.task.results_type) or report
    if stamp_path := item.outputs.get(Output.STAMP):
        if report.results.get_gate().passed is False:
            remove_stamp(stamp_path)
        elif not stamp_path.exists():
            stamp_path.touch()
    return report


def _are_outputs_unmodified(item: Item, report: Report[Results]) -> bool:
    """Compare the outputs by mtime, which a transaction makes equal, and only if that differs by content."""
    report_path = item.outputs[Output.REPORT]
    try:
        mtime_ns = report_path.stat().st_mtime_ns
        return all(
            path.stat().st_mtime_ns == mtime_ns or is_unmodified(key, path, report, report_path)
            for key, path in item.outputs.items()
            if key is not Output.STAMP
        )
    except OSError:
        return False


def _select_member(job: Job, result: JobResult, name: str) -> JobResult:
    """Return the part of the `result` of a joint job that concerns the member `name`."""
    report = result.report
    assert isinstance(report, Report)
    item = job.item.select_member(name)
    member_report = replace(
        report,
        name=name,
        inputs=_format_paths(item.inputs),
        output=_format_main_output(item),
        results=create_formatter(report).select_member(name),
    )
    return _add_thumbnails(job, item, JobResult(name, result.status, member_report))


def _add_thumbnails(job: Job, item: Item, result: JobResult) -> JobResult:
    if not job.render_thumbnails:
        return result
    from brightcli.batch.thumbnails import render_thumbnails

    assert isinstance(result.report, Report)
    return result._replace(thumbnails=render_thumbnails(item, result.report))


def _fail_job(job: Job, message: str) -> JobResult:
    """Revoke an earlier pass of the item, and return its failure."""
    item = job.item
    revoke_passes(filter(None, [item.outputs.get(Output.STAMP)]), list_report_paths(item))
    report = FailureReport(
        command=job.task.command, name=item.name, inputs=_format_paths(item.inputs), error=message
    )
    return JobResult(item.name, "failed", report)


def _format_main_output(item: Item) -> str | None:
    """Return the path of the main output, or the directory of those of a joint job's members."""
    for key, path in item.outputs.items():
        if key is Output.MAIN:
            return str(path)
        if isinstance(key, MemberFile) and key.role is Output.MAIN:
            return str(path.parent)
    return None


def _format_paths(paths: Mapping[Any, Path]) -> dict[str, str]:
    return {str(key): str(path) for key, path in paths.items()}


def _describe_file_settings(settings: FileSettings) -> dict[str, object]:
    """Return `settings` for the report. A nonfinite `nodata` becomes text, since null means unset."""
    nodata = settings.nodata
    is_nonfinite = isinstance(nodata, float) and not math.isfinite(nodata)
    return settings._asdict() | {"nodata": str(nodata) if is_nonfinite else nodata}


def _compute_fingerprint(job: Job, context: JobContext) -> str:
    """Return a checksum of the version, the settings, the paths and the state of the input files."""
    item = job.item
    paths = [
        [(str(key), os.path.abspath(path)) for key, path in files.items() if key is not Output.STAMP]
        for files in (item.inputs, item.outputs)
    ]
    file_states = sorted(context.file_states.items())
    description = ascii((__version__, job.task, item.file_settings, paths, file_states)).encode()
    return f"{zlib.crc32(description):08x}{zlib.adler32(description):08x}"
