"""Resuming a run, and protecting its directory."""

import errno
import json
import shutil
import signal

import pytest
from helpers.random_networks import are_weights_identical

import mnistlm
from mnistlm import InputError
from mnistlm.training.callbacks import Progress
from mnistlm.training.run_directory import open_model_output


@pytest.fixture
def run_copy(trained_run_directory, tmp_path):
    return shutil.copytree(trained_run_directory, tmp_path / "run")


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train.optimizer": "adam"},
        {"train.skip": 0.3},
        {"train.batch_norm": True, "train.batch_size": 32},
        {"train.optimizer": "kronecker-lm", "hessian.patterns": 16},
        {"train.optimizer": "kronecker-lm", "train.batch_norm": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_run_interrupted_after_every_chunk_ends_at_same_weights(
    train_small_net, tmp_path, settings, signal_number
):
    def send_signal(event):
        if isinstance(event, Progress):
            signal.raise_signal(signal_number)

    settings = settings | {"hessian.per_epoch": 2}
    expected = train_small_net(settings=settings)
    model = None
    interruption_count = 0
    while model is None:
        try:
            model = train_small_net(
                settings=settings, out=tmp_path, resume=True, on_event=send_signal
            )
        except KeyboardInterrupt:
            interruption_count += 1
    assert interruption_count >= 3
    assert are_weights_identical(model.tensors, expected.tensors)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    expected_losses = [epoch.loss for epoch in expected.outcome.history]
    assert [json.loads(line)["loss"] for line in lines] == expected_losses


def test_resume_names_difference_in_spec_or_data(run_copy, small_spec_path, mnist):
    with pytest.raises(InputError, match=r"train\.epochs was 12 and is now 3"):
        mnistlm.train(small_spec_path, out=run_copy, resume=True)
    with pytest.raises(InputError, match="other data"):
        mnistlm.train(out=run_copy, resume=True, data=(mnist.images[:500], mnist.labels[:500]))


@pytest.mark.parametrize("spec", [None, "fast"])
def test_resume_refuses_run_without_checkpoint(run_copy, spec):
    (run_copy / "checkpoint.safetensors").unlink()
    files = read_files(run_copy)
    with pytest.raises(InputError, match="holds a model but no checkpoint"):
        mnistlm.train(spec, out=run_copy, resume=True)
    assert read_files(run_copy) == files


@pytest.mark.parametrize(
    "arguments", [["quantize"], ["prune", "--sparsity", 0.2, "--epochs", 0], ["combine", "run"]]
)
def test_resume_refuses_output_of_other_command(run_copy, run_cli_subprocess, tmp_path, arguments):
    command, *options = arguments
    run_cli_subprocess(command, run_copy, *options, "--out", "derived")
    files = read_files(tmp_path / "derived")
    with pytest.raises(InputError, match="holds a model but no checkpoint"):
        mnistlm.train(out=tmp_path / "derived", resume=True)
    assert read_files(tmp_path / "derived") == files


def test_resume_refuses_to_replace_model_saved_over_the_runs(run_copy):
    model = mnistlm.load(run_copy)
    mnistlm.combine([model, model]).save(run_copy / "model.safetensors")
    files = read_files(run_copy)
    with pytest.raises(InputError, match="not the model of the checkpoint"):
        mnistlm.train(out=run_copy, resume=True)
    assert read_files(run_copy) == files


def test_resume_regenerates_truncated_model(run_copy):
    model_path = run_copy / "model.safetensors"
    content = model_path.read_bytes()
    model_path.write_bytes(content[:-100])
    mnistlm.train(out=run_copy, resume=True)
    assert model_path.read_bytes() == content


def test_resume_does_not_start_default_preset_from_leftover_metadata(run_copy):
    for name in "model.safetensors", "checkpoint.safetensors", "metrics.jsonl":
        (run_copy / name).unlink()
    with pytest.raises(InputError, match="no run to resume"):
        mnistlm.train(out=run_copy, resume=True)


def test_train_refuses_existing_run(train_small_net, run_copy):
    files = read_files(run_copy)
    with pytest.raises(InputError, match="already holds a run"):
        train_small_net(out=run_copy)
    assert read_files(run_copy) == files


def test_train_refuses_locked_directory(train_small_net, tmp_path):
    with (
        open_model_output(tmp_path, overwrite=False),
        pytest.raises(InputError, match="another run is writing"),
    ):
        train_small_net(out=tmp_path)
    with pytest.raises(InputError, match="another run is writing"):
        train_small_net(
            out=tmp_path, on_event=lambda event: train_small_net(out=tmp_path, overwrite=True)
        )


def test_train_works_on_file_system_without_locks(train_small_net, tmp_path, monkeypatch, caplog):
    def fail_to_lock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_to_lock)
    model = train_small_net(out=tmp_path / "run", epochs=1)
    assert "has no locks" in caplog.text
    assert are_weights_identical(mnistlm.load(tmp_path / "run").tensors, model.tensors)
