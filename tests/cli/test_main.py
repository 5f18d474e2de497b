"""Behaviour that all commands share."""

import csv
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import mnistlm
from mnistlm.models import load_model, save_model

RUN = "RUN"  # a placeholder for the trained run's directory
MARKUP_CLASS_NAMES = ["=1+1", "<script>x</script>", "[red]a[/b]", "\x1b[2Jb", *"456789"]


def substitute_run(arguments, run_directory):
    return [run_directory if argument == RUN else argument for argument in arguments]


def test_version_flag_prints_the_version(run_cli):
    assert run_cli("--version").stdout == f"mnistlm {mnistlm.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "unneeded_module"),
    [
        (["--help"], "numpy"),
        (["describe", "lenet5"], "mnistlm.engine"),
        (["evaluate", RUN], "numba"),
    ],
    ids=str,
)
def test_command_does_not_import_slow_modules(trained_run_directory, arguments, unneeded_module):
    command = [sys.executable, "-X", "importtime", "-m", "mnistlm"]
    command += substitute_run(arguments, trained_run_directory)
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in import_log
    assert unneeded_module not in import_log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "lenet"], "Did you mean 'lenet5'"),
        (["train", "--set", "train.rat=1"], "Did you mean 'rate'"),
        (["train", "--epochs", "0"], "epochs"),
        (["train", "--data", "nowhere"], "nowhere"),
        (["train", "--relabel", "10"], "OLD=NEW"),
        (["evaluate", "nothing"], "no model at"),
        (["inspect"], "--images"),
        (["hessian", RUN, "--method", "exact"], "gauss-newton"),
        (["hessian", RUN, "--out", "no/directory/h.npz"], "not a writable directory"),
        (["prune", RUN, "--sparsity", "1", "--out", "p"], "sparsity"),
    ],
    ids=str,
)
def test_invalid_input_exits_with_status_2(run_cli, trained_run_directory, arguments, message):
    result = run_cli(*substitute_run(arguments, trained_run_directory), status=2)
    assert message in result.stderr
    assert not result.stdout
    assert not list(run_cli.directory.rglob("*.safetensors"))


@pytest.mark.parametrize(
    "command_line",
    [
        "evaluate run",
        "describe run",
        "combine run run --out new",
        "prune run --sparsity 0.5 --out new",
        "train --from run --out new",
        "export run --out new.onnx",
    ],
)
def test_command_rejects_model_with_zeroed_block(run_cli, run_directory_copy, command_line):
    with (run_directory_copy / "model.safetensors").open("r+b") as file:
        file.seek(-8192, os.SEEK_END)
        file.write(bytes(4096))
    files_before = run_cli.read_files()
    assert "checksum" in run_cli(*command_line.split(), status=2).stderr
    assert run_cli.read_files() == files_before


def test_train_evaluate_and_hessian_work_in_separate_processes(
    run_cli_subprocess, tmp_path, train_arguments
):
    stderr = run_cli_subprocess(*train_arguments).stderr
    assert re.search(r"epoch 3/3 .*lr .*loss .*errors", stderr)
    assert "\x1b" not in stderr
    assert stderr.splitlines()[-1] == "Next: mnistlm evaluate runs/small"

    summary = run_cli_subprocess.json(*train_arguments, "--threads", 1)
    model_path = tmp_path / summary["model"]
    assert summary["model"] == "runs/small-2/model.safetensors"
    assert (summary["epochs"], summary["patterns"], summary["test_patterns"]) == (3, 6000, 500)
    assert model_path.read_bytes() == (tmp_path / "runs/small/model.safetensors").read_bytes()
    assert run_cli_subprocess.json("evaluate", model_path)["errors"] == summary["test_errors"]

    analysis = run_cli_subprocess.json(
        "hessian", "runs/small", "--eigenvalues", 2, "--out", "h.npz"
    )
    assert (analysis["method"], analysis["patterns"]) == ("lecun", 500)
    assert len(analysis["eigenvalues"]) == 2
    saved = np.load(tmp_path / "h.npz")
    for name, tensor in load_file(model_path).items():
        assert saved[name].shape == tensor.shape
        assert saved[f"{name}.saliency"].shape == tensor.shape


def test_commands_accept_pruned_model_and_ensemble(run_cli, trained_run_directory, mnist):
    pruning_options = ["--sparsity", 0.5, "--structured", "--rounds", 1, "--epochs", 6]
    run_cli("prune", trained_run_directory, *pruning_options, "--out", "pruned")
    run_cli("combine", trained_run_directory, "pruned", "--out", "ensemble")
    dense_count, pruned_count, ensemble_count = (
        run_cli.json("describe", model)["nonzero_parameters"]
        for model in (trained_run_directory, "pruned", "ensemble")
    )
    assert pruned_count <= dense_count / 2
    assert ensemble_count == dense_count + pruned_count

    line = np.pad(np.hstack([np.pad(mnist.images[index], 4) for index in (1, 3, 21)]), 20)
    Image.fromarray(~line).resize((450, 230), Image.Resampling.BICUBIC).save("page.png")
    for model in "pruned", "ensemble":
        assert "Confusion" in run_cli("evaluate", model).stdout
        pages = run_cli.json("read", model, "page.png", "--annotate", "boxes.png")
        assert pages[0]["lines"] == ["010"]
        run_cli("export", model, "--out", "net.onnx")
        run_cli("report", model, trained_run_directory, "--out", "page.html")
    assert "Step sizes" in run_cli("hessian", "pruned", "--method", "gauss-newton").stdout
    assert "of 2" in run_cli("hessian", "ensemble", status=2).stderr


def test_user_text_is_escaped_in_terminal_csv_and_html(
    run_cli_subprocess, tmp_path, trained_run_directory, mnist
):
    run_directory = tmp_path / "<b>run"
    run_directory.mkdir()
    model = load_model(trained_run_directory)
    model.classes = tuple(MARKUP_CLASS_NAMES)
    save_model(model, run_directory / "model.safetensors")
    shutil.copy(trained_run_directory / "metrics.jsonl", run_directory)
    labels = np.array(MARKUP_CLASS_NAMES)[mnist.labels[:99]]
    np.savez(tmp_path / "@d.npz", x_test=mnist.images[:99], y_test=labels)

    wide_terminal = os.environ | {"COLUMNS": "200"}
    for arguments in ("evaluate", "<b>run", "--data"), ("predict", "<b>run"):
        stdout = run_cli_subprocess(*arguments, "@d.npz", env=wide_terminal).stdout
        assert "[red]a[/b]" in stdout
        assert "\x1b" not in stdout

    run_cli_subprocess("predict", "<b>run", "@d.npz", "--csv", "out.csv")
    rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    cells = [cell for row in rows for cell in row]
    assert "'=1+1" in cells
    assert not any(cell.startswith(("=", "@")) for cell in cells)

    run_cli_subprocess("report", "<b>run", "--data", "@d.npz", "--out", "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "<b>run" not in page
    assert "<polyline" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
