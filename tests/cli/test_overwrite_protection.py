"""No command destroys an input, an unrelated file, or a model that has no replacement yet."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mnistlm
from mnistlm.training import run


class SimulatedKill(BaseException):
    """Ends a run like SIGKILL: nothing in the package catches it."""


def raise_simulated_kill(*_arguments, **_keywords):
    raise SimulatedKill


@pytest.fixture
def user_files(run_cli, run_directory_copy, mnist):
    """Fill the working directory with a run, two datasets, two images and unrelated files."""
    images = mnist.images[:60]
    for directory in "tables", "arrays":
        os.mkdir(directory)
    np.savetxt("tables/test.csv", images.reshape(60, -1), "%d", ",")
    np.savez("arrays/train.npz", x=images, y=mnist.labels[:60])
    for name in "a.png", "b.png":
        Image.fromarray(~np.pad(images[0], 20)).save(name)
    for name in "notes.csv", "notes.html", "notes.npz", "notes.onnx":
        Path(name).write_text("Written by another program")


@pytest.mark.usefixtures("user_files")
@pytest.mark.parametrize(
    "command_line",
    [
        "predict run tables --csv tables/test.csv",
        "predict run tables/test.csv --kaggle tables/../tables/test.csv",
        "predict run a.png --stages a.png",
        "predict run a.png --csv notes.csv",
        "predict run a.png --csv run/model.safetensors",
        "predict run a.png --csv run/metrics.jsonl",
        "hessian run --data arrays --out arrays/train.npz",
        "hessian run --out notes.npz",
        "read run --annotate a.png b.png",
        "read run a.png --annotate a.png",
        "describe fast --samples a.png",
        "inspect arrays --samples a.png",
        "audit --images . --labels notes.csv --csv notes.csv",
        "report run --out notes.html",
        "report run --out run/run.json",
        "export run --out notes.onnx",
        "prune run --sparsity 0.5 --out run --overwrite",
        "combine run run --out run --overwrite",
        "import run/model.safetensors --edited --out run --overwrite",
        "train --from run --data arrays --out run --overwrite",
    ],
)
def test_output_never_replaces_an_input_or_another_format(run_cli, command_line):
    files_before = run_cli.read_files()
    assert "cannot write" in run_cli(*command_line.split(), status=2).stderr
    assert run_cli.read_files() == files_before


@pytest.mark.usefixtures("user_files")
@pytest.mark.parametrize(
    "command_line",
    [
        "predict run a.png --csv new.csv",
        "predict run tables/test.csv --kaggle new.csv",
        "hessian run --data arrays --out new.npz",
        "read run a.png --annotate new.png",
        "inspect arrays --samples new.png",
        "report run --data arrays --out new.html",
        "export run --out new.onnx",
    ],
)
def test_command_replaces_its_own_earlier_output(run_cli, command_line):
    arguments = command_line.split()
    output_path = Path(arguments[-1])
    run_cli(*arguments)
    os.utime(output_path, (0, 0))
    run_cli(*arguments)
    assert output_path.stat().st_mtime > 0


def test_overwrite_keeps_the_old_run_until_the_new_one_finishes(
    run_cli, run_directory_copy, small_spec_path, digits_npz_path
):
    def kill_in_second_epoch(event):
        if event.epoch == 2:
            raise SimulatedKill

    files_before = run_cli.read_files()
    run_cli("train", small_spec_path, "--data", "nowhere", "--out", "run", "--overwrite", status=2)
    assert run_cli.read_files() == files_before

    keywords = {"spec": small_spec_path, "data": digits_npz_path, "seed": 5}
    with pytest.raises(SimulatedKill):
        mnistlm.train(out="run", overwrite=True, on_event=kill_in_second_epoch, **keywords)
    assert files_before.items() <= run_cli.read_files().items()

    run_cli("train", "--resume", "--out", "run")
    assert run_cli.read_files().keys() == files_before.keys()
    np.testing.assert_equal(mnistlm.load("run").tensors, mnistlm.train(**keywords).tensors)


def test_overwrite_without_out_replaces_nothing(run_cli, trained_run_directory, train_arguments):
    shutil.copytree(trained_run_directory, "runs/small")
    files_before = run_cli.read_files()
    summary = run_cli.json(*train_arguments, "--epochs", 1, "--overwrite")
    assert "small-2" in summary["model"]
    assert files_before.items() <= run_cli.read_files().items()


def test_overwrite_refuses_another_programs_model(run_cli, small_spec_path):
    os.mkdir("other")
    Path("other/model.safetensors").write_text("Written by another program")
    files_before = run_cli.read_files()
    run_cli("train", small_spec_path, "--out", "other", "--overwrite", status=2)
    assert run_cli.read_files() == files_before


def test_run_killed_while_loading_resumes_with_its_original_arguments(
    run_cli, train_arguments, monkeypatch
):
    arguments = *train_arguments, "--epochs", 1, "--seed", 7, "--transpose"
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(run, "load_dataset", raise_simulated_kill)
        run_cli(*arguments, "--out", "killed")
    assert "starts from the beginning" in run_cli("train", "--resume", "--out", "killed").stderr
    run_cli(*arguments, "--out", "complete")
    np.testing.assert_equal(mnistlm.load("killed").tensors, mnistlm.load("complete").tensors)


def test_resume_of_missing_run_creates_nothing(run_cli):
    assert "no run to resume" in run_cli("train", "--resume", "--out", "typo", status=2).stderr
    assert not os.listdir()
