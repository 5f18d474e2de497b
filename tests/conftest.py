import json
import subprocess
import sys

import numpy as np
import pytest

import mnistlm

SMALL_SPEC = """
input = { size = 29 }
layers = [
  { name = "C1", type = "conv", maps = 4, kernel = 5, stride = 2 },
  { name = "C2", type = "conv", maps = 6, kernel = 5, stride = 2, connect = { fan_in = 2 } },
  { name = "F3", type = "dense", units = 24 },
  { name = "drop", type = "dropout", rate = 0.1 },
  { name = "out", type = "dense", units = 10 },
]

[train]
epochs = 3
batch_size = 40

[hessian]
patterns = 60
"""
COMMAND_TIMEOUT_SECONDS = 200


class SubprocessRunner:
    """Runs mnistlm as a user would, in a process of its own."""

    def __init__(self, directory):
        self.directory = directory

    def start(self, *arguments, **popen_options):
        command = [sys.executable, "-m", "mnistlm", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.directory, **pipes, **popen_options)

    def __call__(self, *arguments, status=0, **popen_options):
        process = self.start(*arguments, **popen_options)
        stdout, stderr = process.communicate(timeout=COMMAND_TIMEOUT_SECONDS)
        assert process.returncode == status, stderr
        assert "Traceback" not in stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture
def run_cli_subprocess(tmp_path):
    return SubprocessRunner(tmp_path)


@pytest.fixture(scope="session")
def mnist():
    return mnistlm.inspect().train


@pytest.fixture(scope="session")
def digits_npz_path(mnist, tmp_path_factory):
    """2,000 training digits, and 500 more as their test set."""
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    x, y = mnist.images, mnist.labels
    np.savez(path, x_train=x[:2000], y_train=y[:2000], x_test=x[-500:], y_test=y[-500:])
    return path


@pytest.fixture(scope="session")
def small_spec_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("spec") / "small.toml"
    path.write_text(SMALL_SPEC)
    return path


@pytest.fixture(scope="session")
def trained_run_directory(small_spec_path, digits_npz_path, tmp_path_factory):
    """A finished run's directory. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("runs") / "small"
    mnistlm.train(small_spec_path, data=digits_npz_path, out=directory, epochs=12)
    return directory
