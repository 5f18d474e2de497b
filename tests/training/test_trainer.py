"""The training loop: its modes, its threads, and sample skipping."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from helpers.random_networks import are_weights_identical

import mnistlm
from mnistlm.engine import CurvatureSession, TrainingSession
from mnistlm.engine.runtime.executor import Program
from mnistlm.spec import load_net
from mnistlm.training.callbacks import Callback
from mnistlm.training.european_ones import add_european_ones
from mnistlm.training.initialization import create_untrained_model
from mnistlm.training.loop import fit


@pytest.mark.parametrize(
    "settings",
    [{"train.batch_size": 1}, {"train.asynchronous": True}, {"train.optimizer": "adam"}],
    ids=str,
)
def test_training_mode_learns(settings, train_small_net):
    assert train_small_net(epochs=8, settings=settings).outcome.test_errors < 75


def test_fit_needs_no_validation_set_and_calls_callbacks_in_order(small_spec_path, digits_npz_path):
    class Recorder(Callback):
        def on_checkpoint(self, checkpoint):
            calls.append(("checkpoint", len(checkpoint.history)))

        def on_epoch_end(self, epoch):
            calls.append(("epoch", epoch.epoch))

    calls = []
    dataset = mnistlm.inspect(digits_npz_path, small_spec_path)
    model = create_untrained_model(load_net(small_spec_path, {"train.epochs": 1}), dataset)
    result = fit(model, dataset.train, callbacks=[Recorder()])
    assert calls == [("checkpoint", 0), ("checkpoint", 1), ("epoch", 1)]
    assert result.history[0].held_patterns == 0
    validated = fit(model, dataset.train, dataset.test)
    assert are_weights_identical(result.model.tensors, validated.model.tensors)


def test_training_continues_during_hessian_estimate(train_small_net, monkeypatch):
    estimate_diagonal = CurvatureSession.estimate_hessian_diagonal
    run_program = Program.run
    thread_names = []
    has_trained = threading.Event()

    def estimate_after_training(session, samples):
        thread_names.append(threading.current_thread().name)
        if len(thread_names) > 1:  # training waits for the first estimate
            assert has_trained.wait(20)
        return estimate_diagonal(session, samples)

    def run_and_signal(program, samples, steps, *arguments):
        rows = run_program(program, samples, steps, *arguments)
        if len(steps) > 1:
            has_trained.set()
        return rows

    monkeypatch.setattr(CurvatureSession, "estimate_hessian_diagonal", estimate_after_training)
    monkeypatch.setattr(Program, "run", run_and_signal)
    settings = {"hessian.per_epoch": 1, "hessian.damping": 0.005}
    train_small_net(settings=settings, on_event=lambda event: has_trained.clear())
    assert ["hessian" in name for name in thread_names] == [True] * 3


@pytest.mark.parametrize("thread_name", ["hessian", "worker"])
def test_exception_in_background_thread_ends_run(train_small_net, monkeypatch, thread_name):
    run_worker = Program.run_worker

    def fail_in_thread(program, *arguments):
        if thread_name in threading.current_thread().name:
            raise RuntimeError("the cause")
        run_worker(program, *arguments)

    monkeypatch.setattr(Program, "run_worker", fail_in_thread)
    monkeypatch.setattr("mnistlm.utils.cpu.count_usable_cores", lambda: 2)
    with pytest.raises(RuntimeError, match="the cause"):
        train_small_net(threads=2)


def test_skip_threshold_follows_previous_epoch_loss(train_small_net):
    """A threshold fixed at the first epoch's loss would skip nearly every sample."""
    history = train_small_net(epochs=12, settings={"train.skip": 1.0}).outcome.history
    assert history[0].backpropagated == 2000
    assert history[-1].loss < history[0].loss / 3
    assert all(200 < epoch.backpropagated < 1200 for epoch in history[2:])


def test_skip_losses_include_dropout_without_augmentation(train_small_net):
    def get_final_loss(skip):
        settings = {"train.skip": skip, "layers.drop.rate": 0.6}
        return train_small_net(distort=False, settings=settings).outcome.history[-1].loss

    assert get_final_loss(1e-9) == pytest.approx(get_final_loss(0), rel=0.1)


def test_saturated_outputs_give_finite_loss(digits_npz_path):
    settings = {"train.init": "normal", "train.init_scale": 100.0}
    model = mnistlm.train("mlp", data=digits_npz_path, epochs=1, settings=settings)
    assert np.isfinite(model.evaluate(digits_npz_path).loss)


def test_validation_samples_are_held_out_and_scored(train_small_net):
    summary = train_small_net(validation=300).outcome.summary()
    assert summary["patterns"] == 3 * 1700
    assert summary["validation_patterns"] == 300
    assert summary["test_patterns"] == 500


@pytest.mark.parametrize("sample_count", [3000, 3, 5])
def test_european_ones_change_only_their_fraction_of_the_ones(mnist, sample_count):
    split = mnist.take(np.arange(sample_count))
    is_changed = (add_european_ones(split, 1, 0.15).images != split.images).any(axis=(1, 2))
    assert split.labels[is_changed].tolist() == [1] * int(0.15 * (split.labels == 1).sum())


def test_run_warns_if_folding_changes_the_net(train_small_net, monkeypatch, caplog):
    fold_batch_norm = TrainingSession.fold_batch_norm

    def fold_on_wrong_images(session, samples, severity):
        fold_batch_norm(session, replace(samples, images=~samples.images), severity)

    settings = {"train.batch_norm": True, "train.optimizer": "sgd"}
    train_small_net(settings=settings)
    assert "saved model is worse" not in caplog.text
    monkeypatch.setattr(TrainingSession, "fold_batch_norm", fold_on_wrong_images)
    train_small_net(settings=settings)
    assert "saved model is worse" in caplog.text
