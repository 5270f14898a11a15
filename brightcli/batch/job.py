"""A unit of work, and its result. Both are picklable, so that any process on any machine can run a job."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from brightcli.commands.base import Task
from brightcli.commands.context import Item
from brightcli.reports.report import FailureReport, Report


class Job(NamedTuple):
    """A task applied to one item.

    Attributes:
        is_batch: Record the checksums of the outputs and, unless `overwrite`, replace only unmodified
            outputs of the same command.
        update: Skip the task if the earlier report shows that the outputs are up to date.
        render_thumbnails: Include thumbnails in the result.
        member_names: The members of a joint job for which the result is to have separate entries.
        error: Why the job cannot run, if that is known in advance.
    """

    task: Task
    item: Item
    is_batch: bool = False
    overwrite: bool = False
    update: bool = False
    render_thumbnails: bool = False
    member_names: Sequence[str] = ()
    error: str | None = None


class JobResult(NamedTuple):
    """The result of a job. An error is a result too, so that the rest of a batch continues.

    Attributes:
        report: A `FailureReport` exactly if `status` is "failed".
        thumbnails: Pairs of caption and PNG data.
        members: The part of this result that concerns each of the job's `member_names`.
    """

    name: str
    status: Literal["done", "skipped", "failed"]
    report: Report[Any] | FailureReport
    thumbnails: Sequence[tuple[str, bytes]] = ()
    members: Sequence[JobResult] = ()
