"""Runs jobs in local processes."""

import sys
from collections.abc import Generator, Iterable
from itertools import islice
from multiprocessing.connection import wait

from brightcli.batch.executors.worker import StartMethod, Worker
from brightcli.batch.job import Job, JobResult

# A forked worker inherits the imported modules, but forking is safe only on Linux.
START_METHOD: StartMethod = "fork" if sys.platform == "linux" else "spawn"


def run_on_pool(
    jobs: Iterable[Job], worker_count: int, thread_count: int
) -> Generator[tuple[int, JobResult]]:
    """Yield the index and result of each job in order of completion. `thread_count` is for each worker."""
    pending_jobs = enumerate(jobs)
    # In order of submission, so that no worker starves.
    job_indices: dict[Worker, int] = {}

    def submit_job(index: int, job: Job, worker: Worker | None = None) -> None:
        worker = worker or Worker(START_METHOD, thread_count, siblings=list(job_indices))
        job_indices[worker] = index
        worker.submit_job(job)

    try:
        for index, job in islice(pending_jobs, worker_count):
            submit_job(index, job)
        while job_indices:
            ready_connections = wait([worker.connection for worker in job_indices])
            worker = next(worker for worker in job_indices if worker.connection in ready_connections)
            result = worker.wait_for_result()
            index = job_indices.pop(worker)
            next_job = next(pending_jobs, None)
            if next_job and worker.process.is_alive():
                submit_job(*next_job, worker)
            else:
                worker.join_process()
                if next_job:
                    submit_job(*next_job)
            yield index, result
    finally:
        for worker in job_indices:
            worker.process.terminate()
        for worker in job_indices:
            worker.join_process()
