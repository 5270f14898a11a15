"""A real Dask scheduler and workers, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tifffile
from distributed import Client

from brightcli.batch.executors import cluster
from tests.support.cli import ENVIRONMENT, ROOT, parse_strict_json, read_report, write_pair_directories

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# Runs at the start of each worker's processes. An item named crash or hang does that when it is opened.
FAULT_INJECTION = """
import os, signal, sys, time
def inject_fault(event, arguments):
    path = str(arguments[0]) if event == "open" else ""
    if path.endswith("after/crash.tif"):
        os.kill(os.getpid(), signal.SIGKILL)
    if path.endswith("after/hang.tif"):
        with open(f"{path}.pid", "w") as file:
            file.write(str(os.getpid()))
        time.sleep(600)
sys.addaudithook(inject_fault)
"""


def wait_until(condition, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timeout after {timeout_seconds} s"
        time.sleep(0.05)


class LoopbackCluster:
    """A scheduler and its workers, which run in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []

    def start_scheduler(self):
        self.scheduler = self.start_process(["scheduler", "--port", "0"])
        scheduler_file = self.directory / "scheduler.json"
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        self.address = parse_strict_json(scheduler_file.read_text())["address"]

    def start_worker(self, option="--no-nanny", package_source=None):
        """Start a worker and wait for it. `package_source` replaces its brightcli/__init__.py."""
        site_directory = self.directory / f"site{len(self.processes)}"
        site_directory.mkdir()
        (site_directory / "sitecustomize.py").write_text(FAULT_INJECTION)
        if package_source:
            (site_directory / "brightcli").mkdir()
            (site_directory / "brightcli/__init__.py").write_text(package_source)
        arguments = ["worker", option, "--nthreads", "1", "--local-directory", self.directory]
        with Client(self.address) as client:
            worker_count = len(client.nthreads())
            process = self.start_process(arguments, PYTHONPATH=f"{site_directory}{os.pathsep}{ROOT}")
            client.wait_for_workers(worker_count + 1, timeout=90)
        return process

    def start_process(self, arguments, **variables):
        line = [sys.executable, "-m", "dask", *arguments, "--scheduler-file", "scheduler.json", *LOOPBACK]
        process = subprocess.Popen(
            line, cwd=self.directory, env=os.environ | variables, stderr=subprocess.DEVNULL, process_group=0
        )
        self.processes.append(process)
        return process

    def start_client(self, line):
        arguments = ["brightcli", *line.split(), "--scheduler", self.address]
        self.processes.append(
            subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT, process_group=0)
        )
        return self.processes[-1]

    def list_workers(self):
        with Client(self.address) as client:
            return sorted(client.nthreads())

    def stop_processes(self):
        for process in self.processes:
            with suppress(ProcessLookupError):  # the group includes the process's children
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_cluster(tmp_path_factory):
    loopback_cluster = LoopbackCluster(tmp_path_factory.mktemp("cluster"))
    try:
        loopback_cluster.start_scheduler()
        yield loopback_cluster
    finally:
        loopback_cluster.stop_processes()


@pytest.fixture
def empty_cluster(tmp_path_factory):
    yield from run_cluster(tmp_path_factory)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """One worker under a nanny, as `dask worker` starts it by default."""
    for loopback_cluster in run_cluster(tmp_path_factory):
        loopback_cluster.start_worker("--nanny")
        yield loopback_cluster


def use_cluster_settings(monkeypatch, **settings):
    run_with_settings = partial(cluster.run_on_cluster, settings=cluster.ClusterSettings(**settings))
    monkeypatch.setattr(cluster, "run_on_cluster", run_with_settings)


def test_cluster_results_equal_local_results_after_a_worker_is_killed(brightcli, empty_cluster):
    workers = [empty_cluster.start_worker() for _ in range(2)]
    write_pair_directories({f"item{number}": number % 9 for number in range(20)})
    client = empty_cluster.start_client("detect before after -o remote --json")
    remote_lines = [client.stdout.readline()]
    os.killpg(workers[0].pid, signal.SIGKILL)
    remote_lines += client.stdout.readlines()
    assert client.wait() == 0
    local_lines = brightcli("detect before after -o local --json").out.splitlines()
    assert [parse_strict_json(line)["regions"] for line in remote_lines] == [
        parse_strict_json(line)["regions"] for line in local_lines
    ]
    for mask in Path("local").glob("*.tif"):
        assert mask.read_bytes() == Path("remote", mask.name).read_bytes()
    assert len(list(Path("remote").iterdir())) == 40
    assert "skipped 20" in " ".join(brightcli("detect before after -o remote --update").out.split())


def test_second_run_reads_new_sidecar_of_shared_input(brightcli, shared_cluster):
    write_pair_directories({"x": 0, "y": 0})
    template = tifffile.imread("a.tif")
    template[20:30, 30:40] = 7
    tifffile.imwrite("a.tif", template)
    line = f"detect a.tif after -o out --scheduler {shared_cluster.address}"
    assert brightcli(line).status == 0
    assert read_report("out/x.tif")["valid_pixels"] == template.size
    Path("a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand></PAMDataset>'
    )
    assert brightcli(line).status == 0
    assert read_report("out/x.tif")["valid_pixels"] == np.count_nonzero(template != 7)


def test_crash_fails_only_its_item_and_kills_no_worker(brightcli, shared_cluster):
    write_pair_directories({"a": 0, "crash": 0, "z": 8})
    workers = shared_cluster.list_workers()
    status, out, _ = brightcli(f"detect before after -o out --json --scheduler {shared_cluster.address}")
    assert status == 2
    assert [parse_strict_json(line)["status"] for line in out.splitlines()] == ["done", "failed", "done"]
    assert sorted(os.listdir("out")) == ["a.tif", "a.tif.json", "z.tif", "z.tif.json"]
    assert shared_cluster.list_workers() == workers


def test_sigterm_stops_running_and_pending_jobs(brightcli, shared_cluster):
    write_pair_directories(dict.fromkeys(["hang", "x", "y", "z"], 0))
    client = shared_cluster.start_client("detect before after -o out")
    wait_until(Path("after/hang.tif.pid").exists)
    completed_names = [name for name in sorted(os.listdir("out")) if not name.startswith(".")]
    client.terminate()
    assert client.wait(60) == 143
    # The worker has one thread, so this job runs only after the others have ended.
    assert brightcli(f"detect a.tif b.tif -o later.tif --scheduler {shared_cluster.address}").status == 0
    assert sorted(os.listdir("out")) == completed_names


@pytest.mark.parametrize(
    ("package_source", "expected_text"),
    [("__version__ = '0.0.1'", "has brightcli 0.0.1"), ("raise ImportError", "cannot import brightcli")],
)
def test_worker_without_this_version_is_an_error(brightcli, empty_cluster, package_source, expected_text):
    waiting_client = empty_cluster.start_client("detect a.tif b.tif -o early.tif")
    with Client(empty_cluster.address) as client:
        wait_until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    empty_cluster.start_worker(package_source=package_source)
    assert waiting_client.wait(60) == 2
    status, _, err = brightcli(f"detect a.tif b.tif -o late.tif --scheduler {empty_cluster.address}")
    assert (status, expected_text in err) == (2, True)
    assert sorted(os.listdir()) == ["a.tif", "b.tif"]


def test_cluster_without_workers_times_out(brightcli, empty_cluster, monkeypatch):
    use_cluster_settings(monkeypatch, first_worker_timeout=0.2, poll_interval=0.1)
    status, _, err = brightcli(f"detect a.tif b.tif -o m.tif --scheduler {empty_cluster.address}")
    assert (status, "no worker for 0.2 s" in err) == (2, True)


@pytest.mark.parametrize(
    ("lost_process", "expected_text"), [("worker", "no worker"), ("scheduler", "was lost")]
)
def test_loss_of_last_worker_or_scheduler_is_an_error(
    brightcli, empty_cluster, monkeypatch, lost_process, expected_text
):
    worker = empty_cluster.start_worker()
    write_pair_directories({"hang": 0})
    use_cluster_settings(monkeypatch, connect_timeout=3, restart_timeout=0.2, poll_interval=0.1)

    def kill_process_when_job_starts():
        wait_until(Path("after/hang.tif.pid").exists)
        os.killpg((worker if lost_process == "worker" else empty_cluster.scheduler).pid, signal.SIGKILL)

    with ThreadPoolExecutor() as pool:
        kill_future = pool.submit(kill_process_when_job_starts)
        status, _, err = brightcli(f"detect before after -o out --scheduler {empty_cluster.address}")
        kill_future.result()
    assert (status, expected_text in err) == (2, True)


def test_unreachable_scheduler_gives_one_error(brightcli, monkeypatch):
    use_cluster_settings(monkeypatch, connect_timeout=0.2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        status, _, err = brightcli(
            f"subtract a.tif b.tif -o m.tif --scheduler 127.0.0.1:{unlistening_socket.getsockname()[1]}"
        )
    assert (status, err.count("\n")) == (2, 1)
    assert "cannot connect" in err
