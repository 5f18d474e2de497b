"""Runs in local processes, and on Dask clusters that the tests start on the loopback interface."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

import mnistlm
from mnistlm import InputError
from mnistlm.sweeps import executors

LOOPBACK = "127.0.0.1"


@pytest.fixture
def empty_cluster():
    """A scheduler in this process, with no workers."""
    with LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=False,
        host=LOOPBACK,
        dashboard_address=f"{LOOPBACK}:0",
        protocol="tcp",
    ) as cluster:
        yield cluster


@pytest.fixture
def subprocess_cluster(tmp_path_factory):
    """A scheduler's address and two worker processes, each in its own empty directory."""
    scheduler_file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    processes = []

    def start_node(role, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--host", LOOPBACK]
        command += ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        command += ["--scheduler-file", scheduler_file, *options]
        directory = tmp_path_factory.mktemp(role)
        processes.append(subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL))

    try:
        start_node("scheduler", "--port", "0")
        for _ in range(2):
            start_node("worker", "--nthreads", "1", "--no-nanny")
        with Client(scheduler_file=scheduler_file, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def find_worker_process_ids(parent_id):
    child_lists = Path(f"/proc/{parent_id}/task").glob("*/children")
    child_ids = " ".join(path.read_text() for path in child_lists).split()
    return [
        int(child_id)
        for child_id in child_ids
        if b"spawn_main" in Path(f"/proc/{child_id}/cmdline").read_bytes()
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
def test_run_is_retried_after_local_worker_is_killed(
    run_cli_subprocess, sweep_arguments, read_model_files
):
    arguments = [*sweep_arguments, "--seeds", 3, "--epochs", 30, "--jobs", 1, "--out", "sweep"]
    with run_cli_subprocess.start(*arguments) as process:
        assert any(line.startswith("1/3") for line in process.stderr)
        (worker_id,) = find_worker_process_ids(process.pid)
        os.kill(worker_id, signal.SIGKILL)
        process.communicate(timeout=100)
    assert process.returncode == 0
    assert len(read_model_files("sweep")) == 3


def test_cluster_matches_local_weights_after_worker_is_killed(
    run_cli_subprocess, sweep_arguments, read_model_files, subprocess_cluster
):
    address, workers = subprocess_cluster
    arguments = [*sweep_arguments, "--vary", "train.rate=0.001,0.002,0.003", "--epochs", 12]
    with run_cli_subprocess.start(*arguments, "--scheduler", address, "--out", "remote") as process:
        assert any(line.startswith("1/6") for line in process.stderr)
        workers[0].kill()
        _, stderr = process.communicate(timeout=100)
    assert process.returncode == 0, stderr
    run_cli_subprocess(*arguments, "--out", "local")
    assert len(read_model_files("remote")) == 6
    assert read_model_files("remote") == read_model_files("local")


def test_sweep_warns_while_cluster_has_no_workers(
    empty_cluster, small_spec_path, digits_npz_path, tmp_path, monkeypatch
):
    warnings = []

    def add_worker(message):
        warnings.append(message)
        threading.Thread(target=empty_cluster.scale, args=[1]).start()

    monkeypatch.setattr(executors.logger, "warning", add_worker)
    address = empty_cluster.scheduler_address
    result = mnistlm.sweep(small_spec_path, data=digits_npz_path, out=tmp_path, scheduler=address)
    (warning,) = warnings
    assert "no workers yet" in warning
    assert result.ranking[0].runs[0].finished
    assert len(repr(result)) < 100 + len(result.csv)


def test_sweep_rejects_scheduler_with_other_release(
    empty_cluster, small_spec_path, digits_npz_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(mnistlm, "__version__", "0.2.9")  # only the cluster's side reads it again
    address = empty_cluster.scheduler_address
    with pytest.raises(InputError, match=r"the scheduler at .* has mnistlm 0\.2\.9"):
        mnistlm.sweep(small_spec_path, data=digits_npz_path, out=tmp_path, scheduler=address)


def test_sweep_rejects_worker_without_package(
    empty_cluster, small_spec_path, digits_npz_path, tmp_path, monkeypatch
):
    empty_cluster.scale(1)
    monkeypatch.setattr(Client, "run", lambda client, function: {"worker-1": "no mnistlm"})
    address = empty_cluster.scheduler_address
    with pytest.raises(InputError, match="the worker at worker-1 has no mnistlm"):
        mnistlm.sweep(small_spec_path, data=digits_npz_path, out=tmp_path, scheduler=address)
