"""A process that runs one job at a time, so that its exit fails only that job."""

import multiprocessing
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from brightcli.batch.job import Job, JobResult
from brightcli.batch.runner import handle_worker_exit, try_run_job
from brightcli.batch.signals import block_stop_signals, install_stop_handlers
from brightcli.blocks import Runtime, use_runtime
from brightcli.formats import configure_libraries

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

type StartMethod = Literal["fork", "spawn"]


class Worker:
    """The parent's handle on a worker process.

    Args:
        start_method: How the process is created.
        thread_count: The threads that each job may use.
        siblings: The other running workers, whose connections a forked process inherits.
    """

    def __init__(self, start_method: StartMethod, thread_count: int, siblings: Sequence[Worker] = ()) -> None:
        self.connection, child_connection = multiprocessing.Pipe()
        inherited_connections = [worker.connection for worker in (self, *siblings) if start_method == "fork"]
        self.process = multiprocessing.get_context(start_method).Process(  # type: ignore[attr-defined]
            target=_run_worker, args=(child_connection, inherited_connections, thread_count), daemon=True
        )
        with block_stop_signals():  # until the worker has installed its handlers
            self.process.start()
        child_connection.close()

    def submit_job(self, job: Job) -> None:
        """Start `job`. The result of the previous job must have been received."""
        self._job = job
        with suppress(ConnectionError):  # the worker has exited, which `wait_for_result` reports
            self.connection.send(job)

    def wait_for_result(self) -> JobResult:
        """Return the result of the submitted job, which is a failure if the process exits."""
        try:
            result: JobResult = self.connection.recv()
        except EOFError, OSError:
            self.process.join()
            signal_number = -(self.process.exitcode or 0)
            cause = signal.strsignal(signal_number) if signal_number > 0 else None
            return handle_worker_exit(self._job, (cause or "stopped").lower())
        return result

    def join_process(self) -> None:
        """Wait for the process to exit, which it does after its current job."""
        self.connection.close()
        self.process.join()


def _run_worker(connection: Connection, inherited_connections: list[Connection], thread_count: int) -> None:
    # With the parent's ends closed here, every worker gets EOF if the parent is killed.
    for inherited_connection in inherited_connections:
        inherited_connection.close()
    if not sys.warnoptions:  # warnings from libraries are addressed to programmers
        warnings.simplefilter("ignore")
    configure_libraries()
    with (
        suppress(EOFError, ConnectionError, KeyboardInterrupt),
        use_runtime(Runtime(thread_count=thread_count)),
    ):
        install_stop_handlers()
        while True:
            connection.send(try_run_job(connection.recv()))
