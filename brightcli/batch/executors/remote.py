"""The part of a cluster run that executes on a Dask worker.

Each run has its own child processes there. A job that crashes therefore leaves the Dask worker running, a
job can be stopped, and no run sees the images that another has cached.
"""

import multiprocessing
import pickle
import threading
from multiprocessing.connection import wait

from brightcli.batch.executors.worker import Worker

STOP_TIMEOUT_SECONDS = 5

_lock = threading.Lock()
# The run to which each process belongs.
_idle_workers: dict[Worker, str] = {}
_busy_workers: dict[Worker, str] = {}
_stopped_run_ids: set[str] = set()


def run_pickled_job(run_id: str, pickled_job: bytes, thread_count: int) -> bytes:
    """Run a `Job` in a process of the run `run_id`, and return its pickled `JobResult`."""
    job = pickle.loads(pickled_job)
    with _lock:
        if run_id in _stopped_run_ids:
            raise RuntimeError(f"the run {run_id} was stopped")
        worker = _take_idle_worker(run_id) or _start_worker(thread_count)
        _busy_workers[worker] = run_id
    try:
        worker.submit_job(job)
        return pickle.dumps(worker.wait_for_result())
    finally:
        with _lock:
            _idle_workers[worker] = _busy_workers.pop(worker)


def stop_run(run_id: str) -> None:
    """Stop the processes of the run `run_id`, and refuse its further jobs."""
    with _lock:
        _stopped_run_ids.add(run_id)
        workers = [worker for worker, owner in (_idle_workers | _busy_workers).items() if owner == run_id]
        for worker in workers:
            worker.process.terminate()
    for worker in workers:
        wait([worker.process.sentinel], STOP_TIMEOUT_SECONDS)


def _take_idle_worker(run_id: str) -> Worker | None:
    """Return a live idle worker of the run. Those of other runs exit, since a killed client leaves them."""
    while _idle_workers:
        worker, owner = _idle_workers.popitem()
        if owner == run_id and worker.process.is_alive():
            return worker
        worker.join_process()
    return None


def _start_worker(thread_count: int) -> Worker:
    # Dask's nanny makes this process a daemon, which multiprocessing forbids to have children because they
    # could be orphaned. A worker exits when its connection closes.
    multiprocessing.current_process().daemon = False
    return Worker("spawn", thread_count)
