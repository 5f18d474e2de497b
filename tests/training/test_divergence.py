"""Divergence is rolled back; transients and nets that cannot learn are not."""

import signal

import numpy as np
import pytest
from helpers.random_networks import are_weights_identical

import mnistlm
from mnistlm.training.divergence import DivergenceMonitor

NO_CHECK = {"train.divergence_check": False}


@pytest.fixture(scope="module")
def train_full_batch(mnist):
    """Trains a 64-64-10 tanh net by gradient descent, at a rate at which its loss first rises."""
    images = mnist.images[:1500, 2:26, 2:26].reshape(-1, 8, 3, 8, 3).mean(axis=(2, 4))
    images = images.round().astype(np.uint8)
    data = (images[:1000], mnist.labels[:1000]), (images[1000:], mnist.labels[1000:1500])
    spec = {
        "input": {"size": 8, "range": [-1, 1]},
        "loss": "squared-error",
        "layers": [
            {"type": "dense", "units": 64, "activation": "tanh"},
            {"type": "dense", "units": 10},
        ],
        "train": {"optimizer": "sgd", "rate": 0.08, "momentum": 0, "batch_size": 1000},
    }

    def train(settings=None, **options):
        settings = {"train.schedule": "constant", "train.warmup": 0, **(settings or {})}
        return mnistlm.train(
            spec, data=data, epochs=100, distort=False, prepare="none", settings=settings, **options
        )

    return train


@pytest.mark.parametrize("rate", [3.0, 1e3, 1e9])
@pytest.mark.parametrize("preset", ["fast", "oneill"])
def test_diverging_run_is_rolled_back_and_reported(preset, rate, digits_npz_path, tmp_path, caplog):
    settings = {"train.rate": rate, "train.max_step": 0}
    mnistlm.train(preset, data=digits_npz_path, out=tmp_path, epochs=4, settings=settings)
    assert "diverged" in caplog.text
    assert "rate lowered" in caplog.text
    assert mnistlm.load(tmp_path).evaluate(digits_npz_path).errors < 250


def test_net_with_dead_units_is_rescued_by_lower_rate(digits_npz_path):
    settings = {"train.optimizer": "adam", "train.rate": 1.0, "train.max_step": 0}
    model = mnistlm.train("fast", data=digits_npz_path, epochs=4, settings=settings)
    assert model.model.rollbacks
    assert model.outcome.test_errors < 100


@pytest.mark.parametrize("rescue", [True, False])
def test_finite_transient_leaves_run_unchanged(train_full_batch, rescue):
    model = train_full_batch({"train.rescue": rescue})
    losses = [epoch.loss for epoch in model.outcome.history]
    assert max(losses) > 1.5 * losses[0]
    assert model.outcome.test_errors < 175
    assert are_weights_identical(model.tensors, train_full_batch(NO_CHECK).tensors)


def test_run_interrupted_during_lookahead_ends_at_same_weights(
    train_full_batch, tmp_path, monkeypatch
):
    confirm_symptom = DivergenceMonitor._confirm_symptom

    def interrupt_and_confirm(monitor, symptom):
        signal.raise_signal(signal.SIGINT)
        confirm_symptom(monitor, symptom)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DivergenceMonitor, "_confirm_symptom", interrupt_and_confirm)
        train_full_batch(out=tmp_path)
    resumed = train_full_batch(out=tmp_path, resume=True)
    assert are_weights_identical(resumed.tensors, train_full_batch().tensors)


def test_disabled_check_keeps_unstable_rate(digits_npz_path):
    settings = NO_CHECK | {"train.rate": 1e3}
    model = mnistlm.train("mlp", data=digits_npz_path, epochs=2, settings=settings)
    assert not model.model.rollbacks
    assert model.outcome.history[-1].loss > 100


def test_disabled_check_stops_at_non_finite_loss_with_finite_model(train_full_batch, tmp_path):
    with pytest.raises(mnistlm.DivergedError, match="NaN or infinite"):
        train_full_batch(NO_CHECK | {"train.rate": 10.0}, out=tmp_path)
    assert all(np.isfinite(tensor).all() for tensor in mnistlm.load(tmp_path).tensors.values())


def test_slow_run_is_not_reported_as_diverged(train_small_net, caplog):
    train_small_net(settings={"train.rate": 1e-9, "layers.drop.rate": 0.95})
    assert "diverged" not in caplog.text


@pytest.mark.parametrize("depth", [14, 16])
def test_net_that_cannot_learn_is_reported_as_such(depth, digits_npz_path, caplog):
    hidden_layers = [{"type": "dense", "units": 32, "activation": "logistic"}] * depth
    spec = {"layers": [*hidden_layers, {"type": "dense", "units": 10}]}
    settings = {"train.optimizer": "adam"}
    model = mnistlm.train(spec, data=digits_npz_path, epochs=3, distort=False, settings=settings)
    assert not model.model.rollbacks
    assert "diverged" not in caplog.text
    assert caplog.text.count("did not learn") == 1


@pytest.mark.parametrize("seed", range(3))
def test_batch_norm_with_batches_of_three_does_not_diverge(seed, mnist):
    layers = [
        {"type": "conv", "maps": 8, "kernel": 4, "stride": 4},
        {"type": "conv", "maps": 8, "kernel": 4, "stride": 3},
        *[{"type": "conv", "maps": 8, "kernel": 3, "padding": 1}] * 10,
        {"type": "dense", "units": 10},
    ]
    spec = {"layers": layers, "train": {"batch_norm": True, "batch_size": 3, "epochs": 4}}
    data = (mnist.images[:3], mnist.labels[:3]), (mnist.images[-50:], mnist.labels[-50:])
    assert not mnistlm.train(spec, data=data, seed=seed).model.rollbacks
