"""Distortions that the user did not write are kept only where a pilot run supports them."""

import logging

import numpy as np
import pytest
from helpers.datasets import get_mnist_samples
from helpers.random_networks import are_weights_identical
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import mnistlm
from mnistlm.datasets import load_dataset
from mnistlm.training import config, pilot
from mnistlm.training.config import SpecResolver, resolve_config

DENSE_SPEC = {
    "input": {"size": [1, 40]},
    "layers": [
        {"name": "hidden", "type": "dense", "units": 32},
        {"name": "out", "type": "dense", "units": 4},
    ],
}


@pytest.fixture(scope="module")
def signals():
    """1×40 signals whose class is the position of a pulse, which a shift of one pixel changes."""
    rng = np.random.default_rng(0)
    labels = np.arange(800) % 4
    images = rng.normal(0.3, 0.1, (800, 1, 40))
    images[np.arange(800), 0, 18 + labels] += 0.4
    return images.clip(0, 1), labels


@pytest.fixture
def forbid_pilot(monkeypatch):
    monkeypatch.setattr(pilot, "_train", lambda *arguments: pytest.fail("the pilot ran"))


def resolve(data, spec="fast", settings=None, threads=1):
    resolver = SpecResolver(spec, settings or {})
    dataset = load_for_resolver(data, resolver)
    return resolve_config(resolver, dataset, threads)


def load_for_resolver(data, resolver):
    return load_dataset(data, resolver.get_input_constraints())


def test_pilot_keeps_distortions_for_unnormalized_digits():
    images, labels = get_mnist_samples(900)
    resolved = resolve((np.roll(images, 2, axis=2), labels))
    assert resolved.distortion_choice.distorts
    assert resolved.net.spec.distort.severity == 0.5


def test_pilot_disables_distortions_for_permuted_digits():
    images, labels = get_mnist_samples(3000)
    permuted = images.reshape(-1, 784)[:, np.random.default_rng(0).permutation(784)]
    resolved = resolve((permuted.reshape(images.shape), labels), "default")
    assert resolved.net.spec.distort.severity == 0


def test_choice_is_independent_of_threads_and_seed(signals):
    choice = resolve(signals, DENSE_SPEC).distortion_choice
    assert not choice.distorts
    assert resolve(signals, DENSE_SPEC, {"train.seed": 5}, threads=2).distortion_choice == choice


def test_choice_is_logged_recorded_and_kept_on_resuming(tmp_path, signals, caplog, monkeypatch):
    arguments = {"data": signals, "out": tmp_path, "epochs": 2, "threads": 1}
    mnistlm.train(DENSE_SPEC, **arguments)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert any("--distort overrides" in message for message in warnings)
    assert mnistlm.load(tmp_path).model.net.spec.distort.severity == 0
    monkeypatch.setattr(config, "select_distortion", pytest.fail)
    resumed = mnistlm.train(DENSE_SPEC, resume=True, **arguments)
    assert resumed.model.net.spec.distort.severity == 0


def test_interrupted_run_resumes_with_pilot_choice(tmp_path, signals, monkeypatch):
    arguments = {"data": signals, "epochs": 3, "threads": 1}
    expected = mnistlm.train(DENSE_SPEC, **arguments)

    def interrupt(model, epoch):
        if epoch == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mnistlm.train(DENSE_SPEC, out=tmp_path, on_epoch=interrupt, **arguments)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 1
    monkeypatch.setattr(config, "select_distortion", pytest.fail)
    resumed = mnistlm.train(out=tmp_path, resume=True, **arguments)
    assert resumed.model.net.spec.distort.severity == 0
    assert are_weights_identical(resumed.tensors, expected.tensors)


@pytest.mark.parametrize(
    "arguments",
    [
        {"spec": DENSE_SPEC, "distort": True},
        {"spec": DENSE_SPEC, "settings": {"distort.rotation": 3}},
        {"spec": DENSE_SPEC | {"distort": {"shift": 2}}},
    ],
)
def test_distortions_that_the_user_wrote_are_kept(signals, forbid_pilot, arguments):
    model = mnistlm.train(data=signals, epochs=1, threads=1, **arguments)
    assert model.model.net.spec.distort.severity == 1


def test_no_pilot_runs_on_mnist_or_its_subset(forbid_pilot):
    assert resolve(None).distortion_choice is None
    assert resolve(get_mnist_samples(500)).distortion_choice is None


def test_no_pilot_runs_on_too_few_samples(signals, forbid_pilot):
    images, labels = signals
    assert resolve((images[:8], labels[:8]), DENSE_SPEC).distortion_choice is None


def make_large_input_case(side):
    rng = np.random.default_rng(0)
    layers = [
        {"name": "pool", "type": "max-pool", "kernel": side // 4},
        {"name": "out", "type": "dense", "units": 2},
    ]
    data = rng.integers(256, size=(20, side, side), dtype=np.uint8), np.arange(20) % 2
    return data, {"input": {"size": side}, "layers": layers}


def test_pilot_network_stays_small_for_large_input():
    _, spec = make_large_input_case(256)
    pilot_net = pilot._build_pilot_network(SpecResolver(spec).load_network())
    assert pilot_net.parameter_count < 200_000


def test_no_pilot_runs_on_input_beyond_budget(forbid_pilot):
    assert resolve(*make_large_input_case(1000)).distortion_choice is None


def test_pilot_does_not_see_test_split(signals):
    resolver = SpecResolver(DENSE_SPEC)
    dataset = load_for_resolver(signals, resolver)
    expected = resolve_config(resolver, dataset).distortion_choice
    dataset.test.images[:] = 0
    assert resolve_config(resolver, dataset).distortion_choice == expected


@pytest.mark.parametrize("confidence", [0.5, 1, 2])
def test_calibrated_loss_is_minimum_over_temperature(confidence):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=300)
    logits = 0.6 * (rng.normal(size=(300, 4)) + np.eye(4)[labels])

    def compute_loss(scale):
        return -log_softmax(scale * logits, axis=1)[np.arange(300), labels].mean()

    losses = pilot.compute_calibrated_losses(softmax(confidence * logits, axis=1), labels)
    assert losses.mean() == pytest.approx(minimize_scalar(compute_loss).fun, rel=2e-3)
