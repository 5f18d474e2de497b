"""The options and results that carry PyTorch's and Keras's names."""

import pytest
from sklearn.metrics import accuracy_score, f1_score

import mnistlm
from mnistlm.spec.loader import PRESETS


def test_train_command_takes_lr_optimizer_and_validation_fraction(
    run_cli_subprocess, tmp_path, small_spec_path, digits_npz_path
):
    options = "--lr", 0.002, "--optimizer", "adam", "--validation", 0.1, "--out", "run"
    summary = run_cli_subprocess.json("train", small_spec_path, "--data", digits_npz_path, *options)
    assert summary["validation_patterns"] == 200
    assert summary["accuracy"] == 1 - summary["test_errors"] / summary["test_patterns"]
    train_keys = mnistlm.load(tmp_path / "run").spec["train"]
    assert (train_keys["rate"], train_keys["optimizer"]) == (0.002, "adam")


@pytest.mark.parametrize("validation", [1.5, -0.1])
def test_train_rejects_validation_that_is_neither_count_nor_fraction(validation):
    with pytest.raises(mnistlm.InputError, match=f"validation cannot be {validation}"):
        mnistlm.train(validation=validation)


def test_train_help_lists_every_preset(run_cli_subprocess):
    help_text = run_cli_subprocess("train", "--help").stdout
    assert [name for name in PRESETS if name not in help_text] == []


@pytest.mark.parametrize(("progress", "is_shown"), [(None, False), (True, True)])
def test_train_shows_progress_only_if_interactive_or_requested(
    small_spec_path, digits_npz_path, capsys, progress, is_shown
):
    mnistlm.train(small_spec_path, data=digits_npz_path, epochs=1, progress=progress)
    assert ("samples/s" in capsys.readouterr().err) == is_shown


def test_accuracy_and_f1_match_scikit_learn(trained_run_directory, mnist):
    model = mnistlm.load(trained_run_directory)
    images, labels = mnist.images[-800:], mnist.labels[-800:]
    result = model.evaluate(images, labels)
    predictions = model.predict(images).scores.argmax(axis=1)
    assert result.accuracy == pytest.approx(accuracy_score(labels, predictions))
    assert result.macro_f1 == pytest.approx(f1_score(labels, predictions, average="macro"))
    expected_scores = f1_score(labels, predictions, average=None)
    assert [score.f1 for score in result.by_class] == pytest.approx(expected_scores)


def test_summary_lists_layers_and_escapes_their_names(mnist):
    layers = [{"name": "<b>out", "type": "dense", "units": 10}]
    data = mnist.images[:100], mnist.labels[:100]
    model = mnistlm.train({"layers": layers}, data=data, epochs=1)
    assert str(model.summary()).splitlines()[-1].split() == ["total", "7,850", "7,850"]
    assert "&lt;b&gt;out" in model._repr_html_()
