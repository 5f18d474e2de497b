"""A sweep's ranking, ensemble and CSV, and how it resumes."""

import csv
from pathlib import Path

import pytest
from helpers.random_networks import are_weights_identical

import mnistlm
from mnistlm import InputError
from mnistlm.sweeps import runner
from mnistlm.training.run_directory import RunDirectory


def test_sweep_ranks_valid_candidates_then_resumes(
    run_cli_subprocess,
    sweep_arguments,
    read_model_files,
    small_spec_path,
    digits_npz_path,
    tmp_path,
):
    arguments = [*sweep_arguments, "--out", "sweep"]
    arguments += ["--vary", "layers.C1.kernel=99,5", "--vary", "train.rate=1e-6,0.003"]
    result = run_cli_subprocess.json(*arguments, "--committee", status=1)
    best, slow, *invalid = result["ranking"]
    assert best["settings"] == {"layers.C1.kernel": 5, "train.rate": 0.003}
    assert best["mean"] == sum(run["validation_errors"] for run in best["runs"]) / 2
    assert best["mean"] < slow["mean"]
    assert len(invalid) == 2
    assert all("99×99" in run["error"] for candidate in invalid for run in candidate["runs"])
    assert len(mnistlm.load(tmp_path / result["model"]).model.members) == 2

    standalone = mnistlm.train(
        small_spec_path, data=digits_npz_path, seed=1, validation=333, settings=best["settings"]
    )
    swept = mnistlm.load(tmp_path / best["runs"][1]["folder"])
    assert are_weights_identical(swept.tensors, standalone.tensors)

    expected_models = read_model_files("sweep")
    (tmp_path / best["runs"][0]["folder"] / "model.safetensors").unlink()
    stderr = run_cli_subprocess(*arguments, status=1).stderr
    assert "3 of the runs are already" in stderr
    assert "1/1" in stderr
    assert read_model_files("sweep") == expected_models


def test_ensemble_includes_every_run_without_validation(
    run_cli_subprocess, sweep_arguments, digits_npz_path, tmp_path
):
    arguments = [*sweep_arguments, "--vary", "input.deslant=false,true", "--validation", 0]
    assert "--committee" in run_cli_subprocess(*arguments, status=2).stderr

    result = run_cli_subprocess.json(*arguments, "--committee")
    ensemble = mnistlm.load(tmp_path / result["model"])
    specs = [member.net.spec for member in ensemble.model.members]
    variants = [(spec.input.deslant, spec.train.seed) for spec in specs]
    assert variants == [(False, 0), (False, 1), (True, 0), (True, 1)]
    assert ensemble.evaluate(digits_npz_path).errors < 100


def test_diverged_run_ranks_last_without_model(
    run_cli_subprocess, small_spec_path, digits_npz_path, tmp_path
):
    arguments = ["sweep", small_spec_path, "--data", digits_npz_path, "--out", "sweep", "--jobs", 1]
    arguments += ["--set", "train.optimizer=sgd", "--vary", "train.rate=300,1e-6,0.03"]
    result = run_cli_subprocess.json(*arguments)
    ranking = [
        (candidate["settings"]["train.rate"], candidate["diverged"])
        for candidate in result["ranking"]
    ]
    assert ranking == [(0.03, False), (1e-6, False), (300, True)]
    assert run_cli_subprocess.json(*arguments) == result  # read back from the run directories
    best_run, _, diverged_run = (candidate["runs"][0] for candidate in result["ranking"])
    assert not (tmp_path / diverged_run["folder"] / "model.safetensors").exists()

    with (tmp_path / result["csv"]).open() as file:
        best_row, _, diverged_row = csv.DictReader(file)
    assert best_row["rank"] == "1"
    assert best_row["train.rate"] == "0.03"
    assert best_row["folder"] == best_run["folder"]
    assert int(best_row["validation_errors"]) == best_run["validation_errors"]
    assert diverged_row["diverged"] == "true"
    assert diverged_row["validation_errors"] == ""


def test_sweep_does_not_overwrite_foreign_csv(small_spec_path, digits_npz_path, tmp_path):
    (tmp_path / "results.csv").write_text("my own results")
    with pytest.raises(InputError, match=r"results\.csv"):
        mnistlm.sweep(small_spec_path, data=digits_npz_path, out=tmp_path)
    assert (tmp_path / "results.csv").read_text() == "my own results"


@pytest.mark.parametrize("key", ["train.rescue", "train.seed"])
def test_sweep_rejects_reserved_key(key, small_spec_path, tmp_path):
    with pytest.raises(InputError, match=f"a sweep sets {key} itself"):
        mnistlm.sweep(small_spec_path, settings={key: 1}, out=tmp_path)


def test_inferred_settings_apply_to_new_sweep_only(
    small_spec_path, digits_npz_path, tmp_path, monkeypatch
):
    def run_sweep(name):
        options = {"data": digits_npz_path, "settings": {"train.epochs": 1}, "threads": 1}
        return mnistlm.sweep(small_spec_path, out=tmp_path / name, **options)

    def infer_rotation(resolver, dataset, threads):
        config = resolver.adapt(dataset.preparation, dataset.classes)
        return config.with_change({"distort.rotation": 1.0})

    existing_result = run_sweep("existing")
    monkeypatch.setattr(runner, "resolve_config", infer_rotation)
    assert run_sweep("existing") == existing_result

    new_result = run_sweep("new")
    assert mnistlm.load(new_result.model).spec["distort"]["rotation"] == 1.0
    assert run_sweep("new") == new_result


def test_sweep_ranks_by_kept_epoch(small_spec_path, mnist, tmp_path):
    data = mnist.images[:400], mnist.labels[:400]
    settings = {"train.keep_best": True, "train.early_stopping": 1, "train.epochs": 50}
    result = mnistlm.sweep(
        small_spec_path, vary={"train.rate": [0.003]}, data=data, out=tmp_path, settings=settings
    )
    (run,) = result.ranking[0].runs
    errors = [epoch.held_errors for epoch in RunDirectory(Path(run.folder)).read_history()]
    assert len(errors) < 50
    assert run.validation_errors == errors[-2] == min(errors)
