"""A short run of every preset."""

import numpy as np
import pytest

import mnistlm
from mnistlm.spec import PRESETS

EXPENSIVE_PRESETS = {
    "best": {"train.batch_size": 16},
    "resnet": {"train.batch_size": 16},
    "reader": {"train.batch_size": 16, "strings.per_epoch": 192},
}


def test_fast_preset_reaches_its_error_bound_on_mnist():
    assert mnistlm.train("fast").outcome.test_errors < 130


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - EXPENSIVE_PRESETS.keys()))
def test_preset_learns_digits(preset, digits_npz_path):
    model = mnistlm.train(preset, data=digits_npz_path, epochs=4, distort=False)
    assert model.outcome.test_errors < 100


@pytest.mark.parametrize("preset", EXPENSIVE_PRESETS)
def test_expensive_preset_lowers_its_loss_and_reloads(preset, mnist, tmp_path):
    data = mnist.images[:200], mnist.labels[:200]
    settings = EXPENSIVE_PRESETS[preset] | {"hessian.patterns": 16}
    model = mnistlm.train(preset, data=data, epochs=2, settings=settings, out=tmp_path)
    first_epoch, second_epoch = model.outcome.history
    assert second_epoch.loss < first_epoch.loss
    assert not model.model.rollbacks
    np.testing.assert_equal(mnistlm.load(tmp_path).tensors, model.tensors)
