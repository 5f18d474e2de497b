"""Commands under kills, a full disk, a corrupt kernel cache and a memory limit."""

import os
import random
import shutil
import signal
import time

import pytest

import mnistlm
from mnistlm.engine.runtime import kernel_cache

KILL_COUNT = int(os.environ.get("KILLS", "6"))


def make_limit_setter(limit_name, size):
    """Return a `preexec_fn` that sets a resource limit in the child process."""
    resource = pytest.importorskip("resource")  # absent on Windows
    return lambda: resource.setrlimit(getattr(resource, limit_name), (size, size))


def wait_for_epoch(process):
    """Read stderr up to the first finished epoch. Return False if the process exits before one."""
    return any(line.startswith("epoch") for line in process.stderr)


def test_resume_after_random_kills_gives_identical_model(
    run_cli_subprocess, tmp_path, train_arguments
):
    arguments = *train_arguments, "--epochs", 8 * KILL_COUNT
    rng = random.Random(0)
    run_cli_subprocess(*arguments, "--out", "complete")
    for kill_index in range(KILL_COUNT):
        with run_cli_subprocess.start(*arguments, "--out", "killed", "--resume") as process:
            is_training = kill_index % 3 != 0 and wait_for_epoch(process)
            time.sleep(rng.uniform(0, 0.06 if is_training else 0.4))
            process.kill()
    run_cli_subprocess("train", "--resume", "--out", "killed")
    expected = (tmp_path / "complete" / "model.safetensors").read_bytes()
    assert (tmp_path / "killed" / "model.safetensors").read_bytes() == expected


@pytest.mark.skipif(os.name == "nt", reason="only a console can send Ctrl-C on Windows")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_saves_and_prints_the_resume_command(
    run_cli_subprocess, tmp_path, small_spec_path, signal_number
):
    arguments = "train", small_spec_path, "--epochs", 99, "--out", "run"
    with run_cli_subprocess.start(*arguments) as process:
        assert wait_for_epoch(process)
        process.send_signal(signal_number)
        assert "mnistlm train --resume --out run" in process.stderr.read()
    assert process.returncode == 130
    assert mnistlm.load(tmp_path / "run").evaluate().errors < 1000


def test_full_disk_preserves_the_last_checkpoint(
    run_cli_subprocess, tmp_path, trained_run_directory
):
    shutil.copytree(trained_run_directory, tmp_path / "run")
    limit_file_size = make_limit_setter("RLIMIT_FSIZE", 9000)
    arguments = "train", "--resume", "--out", "run"
    result = run_cli_subprocess(*arguments, status=1, preexec_fn=limit_file_size)
    assert "checkpoint.safetensors" in result.stderr
    for path in (tmp_path / "run").iterdir():
        assert path.read_bytes() == (trained_run_directory / path.name).read_bytes()


def test_unusable_output_directory_is_rejected_before_training(run_cli):
    (run_cli.directory / "file").touch()
    stderr = run_cli("train", "--out", "file/run", status=2).stderr
    assert stderr.startswith("Error: cannot use the directory")


def test_concurrent_runs_rebuild_corrupt_kernel_cache(
    run_cli_subprocess, tmp_path, trained_run_directory
):
    """The compiler's child process must also tolerate a start-up hook that prints."""
    kernel_cache.get_scheduler()
    cache_path = kernel_cache.get_cache_path()
    corrupt_content = bytearray(cache_path.read_bytes())
    corrupt_content[5000] ^= 1
    (tmp_path / cache_path.name).write_bytes(corrupt_content)
    (tmp_path / "sitecustomize.py").write_text("print('Welcome')")
    python_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"MNISTLM_CACHE": str(tmp_path), "PYTHONPATH": python_path}

    arguments = "evaluate", trained_run_directory
    processes = [run_cli_subprocess.start(*arguments, env=environment) for _ in range(4)]
    outputs = [process.communicate() for process in processes]
    expected_stdout = "Welcome\n" + run_cli_subprocess(*arguments).stdout
    assert {stdout for stdout, _ in outputs} == {expected_stdout}
    assert any("Compiling" in stderr for _, stderr in outputs)
    assert "Compiling" not in run_cli_subprocess(*arguments, env=environment).stderr


def test_command_works_with_an_unusable_cache_directory(
    run_cli_subprocess, tmp_path, trained_run_directory
):
    (tmp_path / "file").touch()
    environment = os.environ | {"MNISTLM_CACHE": str(tmp_path / "file" / "cache")}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}  # the fallback
    result = run_cli_subprocess("evaluate", trained_run_directory, env=environment)
    assert "Cannot cache" in result.stderr
    assert "errors in 500" in result.stdout


@pytest.mark.parametrize(
    "settings",
    [
        ["layers.F3.units=4000000"],
        ["input.size=1024", "layers.C1.maps=4096"],
        ["input.size=500", "layers.C1.maps=60", "layers.C2.stride=99"],
        ["input.size=300", "train.batch_size=60000"],
        [
            "layers.C1.padding=1024",
            "layers.C1.stride=500",
            "layers.C1.maps=4000",
            "layers.C2.padding=1024",
            "layers.C2.stride=999",
        ],
    ],
    ids=str,
)
def test_oversized_network_is_rejected_within_a_memory_limit(
    run_cli_subprocess, small_spec_path, settings
):
    options = [f"--set={setting}" for setting in settings]
    limit_memory = make_limit_setter("RLIMIT_AS", 3 << 30)
    result = run_cli_subprocess(
        "train", small_spec_path, *options, status=2, preexec_fn=limit_memory
    )
    assert "limit" in result.stderr
