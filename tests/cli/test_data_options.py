"""Commands on a user's own dataset: the data options, and what a run records of them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import write_class_directories
from PIL import Image

import mnistlm
from mnistlm import InputError


@pytest.fixture
def unsplit_npz_path(tmp_path, mnist):
    """600 digits without a test split, whose labels are shifted by one."""
    np.savez(tmp_path / "mine.npz", x=mnist.images[:600], y=(mnist.labels[:600] + 1) % 10)
    return tmp_path / "mine.npz"


@pytest.fixture
def source_options(run_cli, mnist):
    """The options for 60 digit images, and a label file in another directory that lists 50."""
    for directory in "scans", "lists":
        Path(directory).mkdir()
    for index, image in enumerate(mnist.images[:60]):
        Image.fromarray(image).save(f"scans/{index}.png")
    rows = [f"{index}.png,{label % 2}\n" for index, label in enumerate(mnist.labels[:50])]
    Path("lists/parity.csv").write_text("file,label\n" + "".join(rows))
    return "--images", "scans", "--labels", "lists/parity.csv"


def test_inspect_and_train_describe_an_image_directory(run_cli, mnist):
    directory = run_cli.directory / "set"
    write_class_directories(directory, ~mnist.images[:40], ["a", "b"] * 20)
    (directory / "notes.docx").write_text("-")
    values = run_cli.json("inspect", "set", "--samples", "sheet.png")
    assert values["format"] == "pictures"
    assert values["splits"] == {"all": 40}
    assert values["classes"] == ["a", "b"]
    assert (values["size"], values["channels"], values["pixel_range"]) == ([28, 28], 1, [0, 255])
    assert values["skipped"][0]["file"] == "set/notes.docx"
    assert values["preparation"]["inverted"]
    assert np.median(Image.open("sheet.png")) == 0
    assert "inverted" in run_cli("inspect", "set", "--samples", "sheet.png").stdout

    stderr = run_cli("train", "lenet5", "--data", "set", "--epochs", 1, "--batch-size", 8).stderr
    for expected in (
        "Data: set (pictures)",
        "a, b",
        "inverted",
        "2 outputs with random codes",
        "rate = 0.0002",
    ):
        assert expected in stderr


def test_commands_reuse_the_runs_dataset_and_holdout(run_cli, unsplit_npz_path):
    summary = run_cli.json("train", "fast", "--data", unsplit_npz_path, "--out", "run")
    assert b"mine.npz" not in Path("run/model.safetensors").read_bytes()
    shutil.copy("run/model.safetensors", "copy.safetensors")
    for arguments in (
        ["run"],
        ["run", "--data", "mine.npz"],
        ["copy.safetensors", "--data", unsplit_npz_path],
    ):
        evaluation = run_cli.json("evaluate", *arguments)
        assert (evaluation["split"], evaluation["patterns"]) == ("held-out", 60)
        assert evaluation["errors"] == summary["test_errors"]
    assert run_cli.json("evaluate", "run", "--split", "all")["patterns"] == 600
    assert run_cli.json("hessian", "run", "--patterns", 9999)["patterns"] == 540
    run_cli("prune", "run", "--sparsity", 0.3, "--rounds", 1, "--epochs", 2, "--out", "pruned")
    assert run_cli.json("evaluate", "pruned")["errors"] < 20
    for arguments in ["evaluate"], ["hessian"], ["report", "--out", "report.html"]:
        assert "--data" in run_cli(*arguments, "copy.safetensors", status=2).stderr
    assert run_cli.json("evaluate", "copy.safetensors", "--data", "mnist")["errors"] > 9000


def test_changed_dataset_is_not_scored_as_held_out(unsplit_npz_path, mnist):
    model = mnistlm.train("fast", data=unsplit_npz_path, epochs=1)
    np.savez(unsplit_npz_path, x=mnist.images[1000:1700], y=mnist.labels[1000:1700])
    with pytest.raises(InputError, match="has changed since"):
        model.evaluate()
    assert model.evaluate(split="all").patterns == 700


def test_suggested_data_options_work_and_are_recorded(run_cli, trained_run_directory, mnist):
    labels = (mnist.labels[:300] - 1) % 10 + 1  # 0 becomes 10
    np.savez("data.npz", x=mnist.images[:300].swapaxes(1, 2), y=labels)
    arguments = "evaluate", trained_run_directory, "--data", "data.npz"
    assert "--relabel 10=0" in run_cli(*arguments, status=2).stderr
    assert "--transpose" in run_cli(*arguments, "--relabel", "10=0").stderr
    options = "--relabel", "10=0", "--transpose"
    assert run_cli.json(*arguments, *options)["errors"] < 15
    summary = run_cli.json("train", "fast", "--data", "data.npz", *options, "--out", "run")
    assert run_cli.json("evaluate", "run")["errors"] == summary["test_errors"]
    assert json.loads(Path("run/run.json").read_text())["description"]["transposed"]


def test_images_and_labels_options_work_on_every_dataset_command(run_cli, source_options):
    assert run_cli.json("inspect", *source_options)["splits"] == {"all": 50}
    assert run_cli.json("describe", "fast", *source_options)["layers"][-1]["shape"][0] == 2
    summary = run_cli.json("train", "fast", *source_options, "--epochs", 1, "--out", "run")
    for options in source_options, ():
        assert run_cli.json("evaluate", "run", *options)["patterns"] == summary["test_patterns"]
    training_count = 50 - summary["test_patterns"]
    assert run_cli.json("hessian", "run", *source_options)["patterns"] == training_count
    audit = run_cli.json("audit", *source_options, "--folds", 2, "--set", "train.epochs=1")
    assert audit["patterns"] == 50
    run_cli("prune", "run", *source_options, "--sparsity", 0.1, "--epochs", 0, "--out", "pruned")
    run_cli("quantize", "run", *source_options, "--out", "quantized")
    run_cli("report", "run", *source_options, "--out", "report.html")
    run_cli("sweep", "fast", *source_options, "--epochs", 1, "--jobs", 1)


def test_images_and_labels_keywords_work_in_python(source_options):
    paths = {"images": "scans", "labels": Path("lists/parity.csv")}
    model = mnistlm.train("fast", epochs=1, **paths)
    assert model.classes == ("0", "1")
    assert model.evaluate(split="all", **paths).patterns == 50
    gradients = model.gradient(per_pattern=True, **paths)
    assert len(gradients["C1.bias"]) == 50 - model.outcome.test_patterns


def test_inspect_shows_the_augmentation_choice_that_train_makes(run_cli, mnist):
    permutation = np.random.default_rng(0).permutation(784)
    permuted_images = mnist.images[:3000].reshape(-1, 784)[:, permutation].reshape(-1, 28, 28)
    np.savez("permuted.npz", x=permuted_images, y=mnist.labels[:3000])
    values = run_cli.json("inspect", "permuted.npz", "--spec", "fast")
    assert values["distort"] is False
    assert "--distort overrides" in values["notes"][-1]
    arguments = "train", "fast", "--data", "permuted.npz"
    assert values["notes"][-1] in run_cli(*arguments, "--out", "default").stderr
    assert mnistlm.load("default").spec["distort"]["severity"] == 0
    run_cli(*arguments, "--epochs", 1, "--distort", "--out", "forced")
    assert mnistlm.load("forced").spec["distort"]["severity"] > 0
    assert run_cli.json("inspect", "mnist")["distort"] is True


def test_inspect_reports_a_spec_that_does_not_fit_the_dataset(small_spec_path, mnist):
    dataset = mnistlm.inspect((mnist.images[:40], mnist.labels[:40] % 2), small_spec_path)
    assert dataset.distort is None
    assert "expected 2 outputs" in dataset.description.notes[-1]
