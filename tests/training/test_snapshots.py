"""Snapshots and `on_epoch`, through resuming, overwriting and rollbacks."""

from functools import partial

import numpy as np
import pytest
from helpers.random_networks import are_weights_identical

import mnistlm
from mnistlm import InputError
from mnistlm.training.divergence import DivergenceDetected, DivergenceMonitor, Symptom
from mnistlm.training.initialization import initialize_tensors


@pytest.fixture
def run_path(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(train_small_net, run_path):
    return partial(train_small_net, out=run_path)


def read_snapshots(run_path):
    """Return the bytes of each snapshot, by epoch."""
    paths = sorted(run_path.glob("snapshots/epoch-*.safetensors"))
    return {int(path.stem[-3:]): path.read_bytes() for path in paths}


def load_snapshot(run_path, epoch):
    return mnistlm.load(run_path / f"snapshots/epoch-{epoch:03}.safetensors")


def interrupt_after_first_epoch(model, epoch):
    if epoch == 1:
        raise KeyboardInterrupt


def test_snapshots_equal_models_passed_to_on_epoch(train, run_path):
    models = {}
    final = train(epochs=5, keep_every=2, on_epoch=lambda model, n: models.update({n: model}))
    assert list(models) == [0, 1, 2, 3, 4, 5]
    assert list(read_snapshots(run_path)) == [0, 2, 4, 5]
    for epoch in read_snapshots(run_path):
        assert are_weights_identical(load_snapshot(run_path, epoch).tensors, models[epoch].tensors)
    np.testing.assert_equal(models[0].tensors, initialize_tensors(final.model.net))
    last_snapshot = load_snapshot(run_path, 5)
    assert are_weights_identical(last_snapshot.tensors, train(epochs=5, out=None).tensors)
    # Both kinds of model know the run's data.
    assert last_snapshot.evaluate().errors == final.outcome.test_errors
    assert models[2].evaluate().errors == final.outcome.history[1].held_errors


def test_keep_every_requires_output_directory(train):
    with pytest.raises(InputError, match="keep_every"):
        train(keep_every=1, out=None)


def test_resumed_run_continues_snapshots(run_cli_subprocess, train, run_path, tmp_path):
    train(keep_every=1, out=tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train(keep_every=1, on_epoch=interrupt_after_first_epoch)
    (run_path / "snapshots/epoch-001.safetensors").unlink()  # as if killed before writing it
    run_cli_subprocess("train", "--resume", "--out", "run")
    assert read_snapshots(run_path) == read_snapshots(tmp_path / "uninterrupted")
    assert len(read_snapshots(run_path)) == 4


def test_overwrite_replaces_snapshots_only_when_finished(train, run_path):
    train(keep_every=1)
    original = read_snapshots(run_path)
    user_file = run_path / "snapshots/notes.txt"
    user_file.write_text("mine")
    with pytest.raises(InputError, match="also an input"):
        train(start_from=run_path / "snapshots/epoch-000.safetensors", overwrite=True)
    with pytest.raises(KeyboardInterrupt):
        train(keep_every=2, epochs=2, seed=1, overwrite=True, on_epoch=interrupt_after_first_epoch)
    assert read_snapshots(run_path) == original
    train(resume=True, epochs=2, seed=1)
    assert list(read_snapshots(run_path)) == [0, 2]
    assert read_snapshots(run_path)[0] != original[0]
    assert not (run_path / "replacement").exists()
    train(epochs=1, overwrite=True)
    assert not read_snapshots(run_path)
    assert user_file.read_text() == "mine"


def test_rollback_to_start_removes_later_snapshots(train, run_path, monkeypatch):
    check_epoch = DivergenceMonitor.check_epoch
    epochs = []

    def diverge_in_third_epoch(monitor):
        if monitor.trainer.position.epoch == 2 and len(monitor.checkpoint.model.rollbacks) < 4:
            raise DivergenceDetected(Symptom.LOST_ACCURACY)
        return check_epoch(monitor)

    def check_snapshots(model, epoch):
        epochs.append(epoch)
        if model.model.rollbacks:
            assert max(read_snapshots(run_path)) == epoch
            assert are_weights_identical(load_snapshot(run_path, epoch).tensors, model.tensors)

    monkeypatch.setattr(DivergenceMonitor, "check_epoch", diverge_in_third_epoch)
    train(keep_every=1, on_epoch=check_snapshots)
    assert epochs == [0, 1, 2, 1, 2, 3]
