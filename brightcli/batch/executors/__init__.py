"""Runs a plan in this process, on a process pool or on a Dask cluster."""

from collections.abc import Callable, Generator
from contextlib import closing

from brightcli.batch.job import JobResult
from brightcli.batch.planner import Plan
from brightcli.batch.runner import try_run_job
from brightcli.blocks import Runtime, get_cpu_count, use_runtime
from brightcli.blocks.runtime import MAX_DEFAULT_THREAD_COUNT


def run_plan(
    plan: Plan,
    core_count: int | None,
    scheduler_address: str | None,
    report_progress: Callable[[str, int, int], None],
    report_warning: Callable[[str], None],
) -> Generator[JobResult]:
    """Yield the result of each job, in the order of the plan. Closing the generator stops the workers.

    Args:
        plan: The jobs. A single job runs in this process unless there is a scheduler.
        core_count: The cores to use; on a cluster, the threads for each job. None selects a default.
        scheduler_address: The address of a Dask scheduler, or None to run locally.
        report_progress: Called with a label, the completed count and the total count.
        report_warning: Called with a warning that concerns no single job.
    """
    worker_count = min(core_count or get_cpu_count(), plan.job_count)
    if core_count:
        thread_count = core_count // worker_count
    else:
        thread_count = min(get_cpu_count() // worker_count, MAX_DEFAULT_THREAD_COUNT)
    if scheduler_address:
        from brightcli.batch.executors.cluster import run_on_cluster

        completions = run_on_cluster(plan.iter_jobs(), scheduler_address, core_count or 1, report_warning)
    elif plan.job_count > 1:
        from brightcli.batch.executors.pool import run_on_pool

        completions = run_on_pool(plan.iter_jobs(), worker_count, thread_count)
    else:
        with use_runtime(Runtime(thread_count=thread_count, progress=report_progress)):
            result = try_run_job(next(plan.iter_jobs()))
        yield result
        return
    buffered_results: dict[int, JobResult] = {}
    next_index = 0
    with closing(completions):
        for completed_count, (index, result) in enumerate(completions, 1):
            buffered_results[index] = result
            while next_index in buffered_results:
                yield buffered_results.pop(next_index)
                next_index += 1
            report_progress("items", completed_count, plan.job_count)
