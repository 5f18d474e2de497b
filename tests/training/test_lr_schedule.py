"""The schedules and initial weights that the classic papers describe."""

import numpy as np
import pytest

from mnistlm.spec import load_net
from mnistlm.training.initialization import initialize_tensors
from mnistlm.training.lr_schedule import LrSchedule, compute_epoch_count


def compute_rates(epochs, **train_keys):
    """Return the learning rate near the end of each of `epochs`, without warm-up."""
    settings = {f"train.{key}": value for key, value in (train_keys | {"warmup": 0}).items()}
    schedule = LrSchedule(load_net("oneill", settings).spec, 60_000)
    steps = np.array([1800])
    return [schedule.base_rate * schedule.compute_rate_factors(epoch, steps)[0] for epoch in epochs]


def test_step_schedule_matches_lenet5():
    steps = [[2, 0.4], [5, 0.2], [8, 0.1], [12, 0.02]]
    rates = compute_rates([1, 2, 5, 8, 12], rate=5e-4, schedule="steps", steps=steps)
    assert rates == pytest.approx([5e-4, 2e-4, 1e-4, 5e-5, 1e-5])


def test_exponential_schedule_matches_oneill():
    decay = {"decay": 0.794183335, "decay_patterns": 240_000, "min_rate": 5e-5}
    rates = compute_rates([3, 4, 67], rate=1e-3, schedule="exponential", **decay)
    assert rates == pytest.approx([0.001, 0.000794183, 0.00005])


def test_severity_fades_to_zero_before_clean_epochs():
    schedule = LrSchedule(load_net("oneill").spec, 60_000)
    severities = [schedule.compute_severities(epoch, np.array([0]))[0] for epoch in (0, 62, 63)]
    assert severities == pytest.approx([1, 1 / 18.9, 0])


def test_epoch_count_grows_for_small_datasets():
    spec = load_net("default").spec
    small, medium, large = (compute_epoch_count(spec, count) for count in (500, 8000, 60_000))
    assert small > 3 * medium > 6 * large


def test_initial_weights_match_the_papers():
    oneill = initialize_tensors(load_net("oneill"))
    assert np.abs(oneill["F3.weight"]).max() == pytest.approx(0.05, rel=0.01)
    settings = {"train.init": "uniform-fan-in", "train.init_scale": 2.4}
    lenet5 = initialize_tensors(load_net("lenet5", settings))
    assert np.abs(lenet5["C3.weight"][0]).max() == pytest.approx(2.4 / 75, rel=0.1)
    mlp = initialize_tensors(load_net("mlp"))
    assert mlp["hidden.weight"].std() == pytest.approx(1 / 28, rel=0.02)
    assert not mlp["hidden.bias"].any()
