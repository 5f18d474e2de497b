"""`mnistlm train`: what a run reports about itself."""

import json

import numpy as np
import pytest

import mnistlm

DIVERGING_SETTINGS = "--set", "train.optimizer=sgd", "--set", "train.rate=1000"


def test_rollbacks_are_recorded_in_json_metrics_and_model(run_cli, train_arguments):
    result = run_cli(*train_arguments, *DIVERGING_SETTINGS, "--out", "run", "--json")
    rates = [rollback["rate"] for rollback in json.loads(result.stdout)["rollbacks"]]
    assert rates[0] == 250
    assert rates[-1] < 10
    assert result.stderr.count("Rolled back") == len(rates)
    lines = (run_cli.directory / "run" / "metrics.jsonl").read_text().splitlines()
    assert sum(json.loads(line).get("rollbacks", 0) for line in lines) == len(rates)
    assert [rollback.rate for rollback in mnistlm.load("run").model.rollbacks] == rates
    summary = run_cli("train", "--resume", "--out", "run").stdout
    assert f"Rolled back to learning rate {rates[-1]:.3g}" in summary


def test_diverging_run_fails_without_rescue(run_cli, train_arguments):
    no_rescue = "--set", "train.rescue=false"
    result = run_cli(*train_arguments, *DIVERGING_SETTINGS, *no_rescue, "--json", status=1)
    assert "diverged in epoch 1" in result.stderr
    assert "rate 1000" in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (["train.steps=[[1, 0.5]]"], "train.steps does nothing, since train.schedule is 'linear'"),
        (["train.decay=0.9"], "train.decay does nothing"),
        (["targets=[0.1, 0.9]"], "targets does nothing, since the loss is 'cross-entropy'"),
        (["train.optimizer=adam"], "hessian.patterns does nothing"),
        (["tables.spare='X'"], "tables.spare does nothing, since no layer names it"),
    ],
    ids=str,
)
def test_ineffective_setting_gives_a_warning(run_cli, train_arguments, settings, warning):
    options = [f"--set={setting}" for setting in settings]
    assert warning in run_cli(*train_arguments, "--epochs", 1, *options).stderr


def test_effective_setting_gives_no_warning(run_cli, train_arguments):
    options = "--set", "train.steps=[[1, 0.5]]", "--set", "train.schedule=steps"
    assert "train.steps does" not in run_cli(*train_arguments, "--epochs", 1, *options).stderr


def test_layer_named_input_is_an_ordinary_layer(run_cli, small_spec_path, digits_npz_path):
    spec_text = small_spec_path.read_text().replace('"C2"', '"input"')
    (run_cli.directory / "net.toml").write_text(spec_text)
    renamed = mnistlm.train("net.toml", data=digits_npz_path, epochs=1, out="renamed")
    original = mnistlm.train(small_spec_path, data=digits_npz_path, epochs=1)
    assert renamed.evaluate().loss == original.evaluate().loss
    run_cli("export", "renamed", "--out", "net.onnx")  # verifies the graph's scores
    run_cli("report", "renamed", "--out", "page.html")


def test_validation_split_is_scored_and_named(run_cli, mnist):
    splits = {"train": slice(500), "val": slice(500, 600), "test": slice(600, 650)}
    arrays = {f"x_{name}": mnist.images[rows] for name, rows in splits.items()}
    arrays |= {f"y_{name}": mnist.labels[rows] for name, rows in splits.items()}
    np.savez("three.npz", **arrays)
    summary = run_cli.json("train", "fast", "--data", "three.npz")
    assert (summary["validation_patterns"], summary["test_patterns"]) == (100, 50)
    np.savez("two.npz", **{key: array for key, array in arrays.items() if "test" not in key})
    assert "validation errors in 100" in run_cli("train", "fast", "--data", "two.npz").stdout


def test_class_balancing_raises_recall_of_rare_classes(run_cli, mnist):
    rare_digits = 2, 5, 7
    counts = [6 if digit in rare_digits else 300 for digit in range(10)]
    rows = np.concatenate(
        [np.flatnonzero(mnist.labels == digit)[:count] for digit, count in enumerate(counts)]
    )
    np.savez(
        "data.npz",
        x_train=mnist.images[rows],
        y_train=mnist.labels[rows],
        x_test=mnist.images[-2000:],
        y_test=mnist.labels[-2000:],
    )

    def compute_rare_recall(run_directory):
        by_class = run_cli.json("evaluate", run_directory)["by_class"]
        return np.mean([by_class[digit]["recall"] for digit in rare_digits])

    arguments = "train", "fast", "--data", "data.npz"
    result = run_cli(*arguments, "--out", "balanced")
    assert "(train.balance): 2, 5, 7" in result.stderr
    assert "recall" in result.stdout
    run_cli(*arguments, "--out", "unbalanced", "--set", "train.balance=false")
    assert compute_rare_recall("balanced") > compute_rare_recall("unbalanced") + 0.1


def test_fine_tuning_on_new_classes_warns_and_keeps_rbf_codes(digits_npz_path, mnist, caplog):
    base = mnistlm.train("lenet5", data=digits_npz_path, epochs=1)
    first = mnistlm.train(start_from=base, data=(mnist.images[:20], ["A"] * 20), epochs=1)
    second = mnistlm.train(start_from=first, data=(mnist.images[20:40], ["E"] * 20), epochs=1)
    assert "will be forgotten: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, A" in caplog.text
    base_codes, first_codes, second_codes = (
        recogniser.model.net.nodes[-1].codes for recogniser in (base, first, second)
    )
    np.testing.assert_array_equal(second_codes[:10], base_codes)
    np.testing.assert_array_equal(second_codes[:11], first_codes)
    assert len(np.unique(second_codes, axis=0)) == 12
