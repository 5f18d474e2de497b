"""`train.keep_best`, `train.early_stopping`, and stopping from a callback."""

import json
import signal

import pytest
from helpers import random_networks

import mnistlm
from mnistlm import InputError, StopTraining
from mnistlm.training.callbacks import Epoch, Progress
from mnistlm.training.divergence import DivergenceDetected, DivergenceMonitor, Symptom

EPOCH_COUNT = 25
SPEC = {
    "layers": [{"type": "dense", "units": 10}],
    "train": {"optimizer": "sgd", "rate": 0.3, "schedule": "constant", "epochs": EPOCH_COUNT},
    "distort": {"severity": 0},
}
KEEP_BEST = {"train.keep_best": True}
BOTH_KEYS = {"train.keep_best": True, "train.early_stopping": 3}


@pytest.fixture(scope="module")
def train(mnist):
    """Trains on partly wrong labels, so that the validation errors soon rise again."""
    labels = mnist.labels[:500].copy()
    labels[::3] = labels[::3][::-1]
    data = (mnist.images[:500], labels), (mnist.images[500:600], mnist.labels[500:600])

    def train(settings=None, validation=200, spec=SPEC, **options):
        return mnistlm.train(
            spec, data=data, validation=validation, settings=settings, threads=1, **options
        )

    return train


@pytest.fixture(scope="module")
def full_run(train):
    """(the model after each number of epochs, the validation errors of each epoch)"""
    models = []
    history = train(on_epoch=lambda model, _: models.append(model)).outcome.history
    return models, [epoch.held_errors for epoch in history]


def are_weights_identical(first, second):
    return random_networks.are_weights_identical(first.tensors, second.tensors)


def find_first_minimum(errors):
    return errors.index(min(errors)) + 1


def find_stopping_epoch(errors, epoch_count):
    return next(
        length
        for length in range(1, len(errors))
        if length - find_first_minimum(errors[:length]) == epoch_count
    )


def stop_after(last_epoch):
    def on_epoch(model, epoch):
        if epoch == last_epoch:
            raise StopTraining

    return on_epoch


def list_snapshot_epochs(directory):
    return sorted(int(path.stem[-3:]) for path in (directory / "snapshots").iterdir())


def test_keep_best_returns_and_saves_epoch_with_fewest_errors(train, full_run, tmp_path):
    models, errors = full_run
    best_epoch = find_first_minimum(errors)
    assert best_epoch < EPOCH_COUNT
    trained = train(KEEP_BEST, out=tmp_path, keep_every=EPOCH_COUNT)
    assert trained.outcome.kept_epoch == best_epoch
    assert trained.outcome.summary()["validation_errors"] == min(errors)
    assert not trained.outcome.stopped_early
    assert are_weights_identical(trained, models[best_epoch])
    assert are_weights_identical(mnistlm.load(tmp_path), models[best_epoch])
    last_snapshot = mnistlm.load(tmp_path / "snapshots" / f"epoch-{EPOCH_COUNT:03}.safetensors")
    assert are_weights_identical(last_snapshot, models[-1])


@pytest.mark.parametrize("epoch_count", [1, 3])
def test_early_stopping_alone_returns_last_epoch(train, full_run, epoch_count, tmp_path):
    models, errors = full_run
    last_epoch = find_stopping_epoch(errors, epoch_count)
    trained = train({"train.early_stopping": epoch_count}, out=tmp_path, keep_every=100)
    assert trained.outcome.stopped_early
    assert trained.outcome.kept_epoch == len(trained.outcome.history) == last_epoch
    assert are_weights_identical(trained, models[last_epoch])
    assert list_snapshot_epochs(tmp_path) == [0, last_epoch]


def test_interrupted_run_resumes_to_same_epoch_and_then_stays_stopped(train, full_run, tmp_path):
    models, errors = full_run
    last_epoch = find_stopping_epoch(errors, 3)

    def interrupt_after_best_epoch(event):
        if isinstance(event, Progress) and event.epoch == last_epoch - 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(BOTH_KEYS, out=tmp_path, on_event=interrupt_after_best_epoch)
    assert are_weights_identical(mnistlm.load(tmp_path), models[last_epoch - 3])
    for _ in range(2):
        resumed = train(BOTH_KEYS, out=tmp_path, resume=True)
        assert len(resumed.outcome.history) == last_epoch
        assert are_weights_identical(resumed, models[last_epoch - 3])


def test_rollback_to_start_discards_best_epoch(train, monkeypatch):
    check_epoch = DivergenceMonitor.check_epoch

    def diverge_until_restart(monitor):
        if monitor.trainer.position.epoch == 12 and len(monitor.checkpoint.model.rollbacks) < 4:
            raise DivergenceDetected(Symptom.NON_FINITE)
        return check_epoch(monitor)

    def on_epoch(model, epoch):
        models[epoch] = model
        if model.model.rollbacks and epoch == 1:
            raise StopTraining

    monkeypatch.setattr(DivergenceMonitor, "check_epoch", diverge_until_restart)
    models = {}
    trained = train(KEEP_BEST, on_epoch=on_epoch)
    assert trained.outcome.kept_epoch == 1
    assert are_weights_identical(trained, models[1])


def test_keep_best_stores_folded_batch_norm(train, tmp_path):
    settings = KEEP_BEST | {"train.batch_norm": True, "train.epochs": 3}
    models = []
    train(settings, spec="fast", out=tmp_path, on_epoch=lambda model, _: models.append(model))
    resumed = train(settings, spec="fast", out=tmp_path, resume=True)
    assert are_weights_identical(resumed, models[resumed.outcome.kept_epoch])


@pytest.mark.parametrize("key", BOTH_KEYS)
def test_selection_without_validation_split_is_rejected(train, key, tmp_path):
    with pytest.raises(InputError, match=f"{key} needs a validation split"):
        train({key: BOTH_KEYS[key]}, validation=0, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_finetuning_does_not_inherit_selection(train):
    tuned = train(spec=None, validation=None, start_from=train(BOTH_KEYS), epochs=2)
    assert tuned.outcome.kept_epoch == 2


@pytest.mark.parametrize("last_epoch", [0, 2])
def test_callback_stops_run_that_can_be_resumed(train, full_run, last_epoch, tmp_path):
    models, _ = full_run
    stopped = train(out=tmp_path, keep_every=100, on_epoch=stop_after(last_epoch))
    assert stopped.outcome.stopped_early
    assert stopped.outcome.summary()["epochs"] == last_epoch
    assert are_weights_identical(stopped, models[last_epoch])
    assert list_snapshot_epochs(tmp_path)[-1] == last_epoch
    assert are_weights_identical(train(out=tmp_path, resume=True), models[-1])


def test_stop_within_epoch_takes_effect_at_its_end(train, full_run):
    epochs = []

    def on_event(event):
        if isinstance(event, Epoch):
            epochs.append(event.epoch)
        elif event.epoch == 2:
            raise StopTraining

    assert are_weights_identical(train(on_event=on_event), full_run[0][2])
    assert epochs == [1, 2]


@pytest.mark.parametrize("value", [True, False, "stop"])
def test_return_value_of_callback_is_ignored(train, value):
    assert train(epochs=2, on_epoch=lambda model, epoch: value).outcome.kept_epoch == 2


def test_command_names_kept_epoch(run_cli_subprocess, small_spec_path, digits_npz_path, tmp_path):
    arguments = ["train", small_spec_path, "--data", digits_npz_path, "--out", tmp_path]
    arguments += ["--validation", 50, "--epochs", 50, "--threads", 1]
    arguments += ["--set", "train.keep_best=true", "--set", "train.early_stopping=2"]
    text = " ".join(run_cli_subprocess(*arguments).stdout.split())
    summary = json.loads(run_cli_subprocess(*arguments, "--resume", "--json").stdout)
    assert summary["stopped_early"]
    assert summary["kept_epoch"] == summary["epochs"] - 2
    assert f"after epoch {summary['epochs']}. Kept epoch {summary['kept_epoch']}," in text
