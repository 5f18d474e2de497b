import gc
import json
import logging
import shutil
import subprocess
import sys

import pytest

from mnistlm.cli import main


class InProcessCli:
    """Runs a command like `run_cli_subprocess`, but without the cost of starting Python."""

    def __init__(self, directory, capsys, monkeypatch):
        self.directory = directory
        self._capsys = capsys
        self._monkeypatch = monkeypatch

    def __call__(self, *arguments, status=0):
        logger = logging.getLogger("mnistlm")
        original_level = logger.level
        gc_thresholds = gc.get_threshold()
        self._capsys.readouterr()
        with self._monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["mnistlm", *map(str, arguments)])
            patch.setattr(logger, "handlers", [])  # main() replaces these two
            patch.setattr(logger, "propagate", logger.propagate)
            try:
                with pytest.raises(SystemExit) as exit_info:
                    main()
            finally:
                logger.setLevel(original_level)
                gc.set_threshold(*gc_thresholds)
        stdout, stderr = self._capsys.readouterr()
        assert (exit_info.value.code or 0) == status, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    def read_files(self):
        """Return the content of every file under the working directory, except lock files."""
        paths = (path for path in self.directory.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in paths if path.name != ".lock"}


@pytest.fixture
def run_cli(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return InProcessCli(tmp_path, capsys, monkeypatch)


@pytest.fixture
def run_directory_copy(trained_run_directory, tmp_path):
    """A copy of the trained run, at `run` in the working directory."""
    return shutil.copytree(trained_run_directory, tmp_path / "run")


@pytest.fixture
def train_arguments(small_spec_path, digits_npz_path):
    """The arguments that train the small spec on 2,000 digits."""
    return "train", small_spec_path, "--data", digits_npz_path
