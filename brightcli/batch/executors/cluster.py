"""Runs jobs on a Dask cluster whose workers share this machine's file system."""

import logging
import pickle
import queue
import time
import uuid
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from brightcli import __version__
from brightcli.batch.job import Job, JobResult
from brightcli.batch.runner import handle_worker_exit
from brightcli.errors import BrightcliError


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """The limits of a cluster run. Times are in seconds.

    Attributes:
        connect_timeout: For the connection to the scheduler.
        first_worker_timeout: For a cluster that has no worker yet, whose workers may be in a batch queue.
        restart_timeout: For a cluster that has lost all its workers.
        poll_interval: How often the workers are counted while no job completes.
        max_submitted_job_count: Enough to saturate a large cluster, while bounding the scheduler's memory.
    """

    connect_timeout: float = 10
    first_worker_timeout: float = 600
    restart_timeout: float = 20
    poll_interval: float = 1
    max_submitted_job_count: int = 1024


def run_on_cluster(
    jobs: Iterable[Job],
    address: str,
    thread_count: int,
    report_warning: Callable[[str], None],
    settings: ClusterSettings = ClusterSettings(),
) -> Generator[tuple[int, JobResult]]:
    """Yield the index and result of each job in order of completion. Closing the generator stops the jobs.

    Dask reassigns the jobs of a worker that exits. `thread_count` is for each job.

    Raises:
        BrightcliError: Dask is not installed, the connection to the scheduler fails, the cluster has no
            worker, or a worker lacks this version of brightcli.
    """
    with _connect(address, settings) as client:
        run = _ClusterRun(client, address, settings)
        try:
            if not run.check_workers():
                report_warning(f"{address} has no workers yet; waiting for `dask worker {address}`")
            pending_jobs = enumerate(jobs)
            while run.submit_jobs(pending_jobs, thread_count):
                yield run.wait_for_result()
        finally:
            run.stop_jobs()


def _connect(address: str, settings: ClusterSettings) -> Any:
    try:
        import distributed
    except ImportError:
        raise BrightcliError("--scheduler needs Dask: pip install 'brightcli[dask]'") from None
    dask: Any = distributed
    # These loggers print tracebacks for errors that are reported here.
    for logger_name in ("distributed.client", "distributed.batched"):
        logging.getLogger(logger_name).disabled = True
    try:
        return dask.Client(address, timeout=settings.connect_timeout, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BrightcliError(
            f"cannot connect ({error}); specify the address that `dask scheduler` prints",
            f"--scheduler {address}",
        ) from None


class _ClusterRun:
    """The jobs that one client has submitted."""

    def __init__(self, client: Any, address: str, settings: ClusterSettings) -> None:
        self._client = client
        self._subject = f"--scheduler {address}"
        self._settings = settings
        self._run_id = uuid.uuid4().hex
        self._call_remote = _create_remote_caller(__version__)
        self._jobs_by_future: dict[Any, tuple[int, Job]] = {}
        self._completed_futures: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._worker_timeout = settings.first_worker_timeout

    def check_workers(self) -> bool:
        """Return whether there is a worker. Raise if one lacks this version of brightcli."""
        replies = self._client.run(self._call_remote, None)
        for worker_address, (version, _) in replies.items():
            self._require_version(version, f"the worker {worker_address}")
            self._worker_timeout = self._settings.restart_timeout
        return bool(replies)

    def submit_jobs(self, pending_jobs: Iterable[tuple[int, Job]], thread_count: int) -> bool:
        """Submit jobs up to the limit, and return whether any result is outstanding."""
        count = self._settings.max_submitted_job_count - len(self._jobs_by_future)
        for index, job in islice(pending_jobs, count):
            arguments = self._run_id, pickle.dumps(_make_paths_absolute(job)), thread_count
            future = self._client.submit(self._call_remote, "run_pickled_job", *arguments, pure=False)
            self._jobs_by_future[future] = index, job
            future.add_done_callback(self._completed_futures.put)
        return bool(self._jobs_by_future)

    def wait_for_result(self) -> tuple[int, JobResult]:
        """Return the index and result of the next job that completes."""
        future = self._wait_for_future()
        index, job = self._jobs_by_future.pop(future)
        try:
            # With a timeout, since a result is lost if its worker exits before it is transferred.
            version, pickled_result = future.result(timeout=self._settings.restart_timeout)
        except Exception as error:
            self._count_workers()
            return index, handle_worker_exit(job, f"{type(error).__name__}: {error}")
        finally:
            future.release()
        self._require_version(version, "a worker")
        self._worker_timeout = self._settings.restart_timeout
        return index, pickle.loads(pickled_result)

    def stop_jobs(self) -> None:
        """Stop the running jobs and cancel the others, if the scheduler can be reached."""
        if self._client.status == "running":
            with suppress(OSError):
                self._client.run(self._call_remote, "stop_run", self._run_id, on_error="ignore")
                self._client.cancel(list(self._jobs_by_future))

    def _wait_for_future(self) -> Any:
        last_worker_time = time.monotonic()
        while True:
            with suppress(queue.Empty):
                return self._completed_futures.get(timeout=self._settings.poll_interval)
            if self._count_workers():
                last_worker_time, self._worker_timeout = time.monotonic(), self._settings.restart_timeout
            elif time.monotonic() - last_worker_time > self._worker_timeout:
                raise BrightcliError(
                    f"has had no worker for {self._worker_timeout:g} s; start one, and rerun with --update",
                    self._subject,
                )

    def _count_workers(self) -> int:
        if self._client.status == "running":
            with suppress(OSError):
                return len(self._client.nthreads())
        raise BrightcliError("the connection was lost; rerun with --update to resume", self._subject)

    def _require_version(self, version: str | None, worker_name: str) -> None:
        if version != __version__:
            found = f"has brightcli {version}" if version else "cannot import brightcli"
            raise BrightcliError(f"{worker_name} {found}; install version {__version__} there", self._subject)


def _create_remote_caller(expected_version: str) -> Callable[..., tuple[str | None, Any]]:
    """Return a function that returns a worker's version and, if that is expected, calls into `remote`.

    A nested function is pickled by value, so the scheduler and a worker can load it without brightcli.
    """

    def call_remote(function_name: str | None, *arguments: object) -> tuple[str | None, object]:
        try:
            from brightcli import __version__ as version

            if version != expected_version:
                return version, None
            from brightcli.batch.executors import remote
        except ImportError:
            return None, None
        return version, getattr(remote, function_name)(*arguments) if function_name else None

    return call_remote


def _make_paths_absolute(job: Job) -> Job:
    """Return `job` with paths that do not depend on the worker's working directory."""
    item = replace(
        job.item,
        inputs={key: path.absolute() for key, path in job.item.inputs.items()},
        outputs={key: path.absolute() for key, path in job.item.outputs.items()},
    )
    return job._replace(item=item)
