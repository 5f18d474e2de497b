"""Hints for unknown keys and values."""

import pytest

from mnistlm import InputError
from mnistlm.spec import load_net


@pytest.mark.parametrize(
    ("settings", "expected_hint"),
    [
        ({"train.lr": 0.1}, "rate"),
        ({"train.learning_rate": 0.1}, "rate"),
        ({"lr": 0.1}, "train.rate"),
        ({"epochs": 3}, "train.epochs"),
        ({"train.patience": 3}, "early_stopping"),
        ({"train.cutout": 8}, "distort.erase"),
        ({"distort.cutout": 8}, "erase"),
        ({"augment.flip": True}, "distort"),
        ({"layers.C1.channels": 8}, "maps"),
        ({"layers.C1.out_channels": 8}, "maps"),
        ({"layers.C1.filters": 8}, "maps"),
        ({"layers.C1.kernel_size": 3}, "kernel"),
        ({"layers.out.out_features": 3}, "units"),
        ({"layers.C1.type": "Conv2D"}, "conv"),
        ({"layers.C1.type": "BatchNorm2d"}, "train.batch_norm"),
        ({"layers.C1.activation": "sigmoid"}, "logistic"),
        ({"loss": "mse"}, "squared-error"),
        ({"train.momentun": 0.5}, "momentum"),
    ],
)
def test_foreign_or_misspelled_word_gets_our_term_as_hint(settings, expected_hint):
    with pytest.raises(InputError, match=f"Did you mean '{expected_hint}'"):
        load_net("default", settings)


@pytest.mark.parametrize("key", ["train.beta", "train.clip_norm", "layers.C1.colors"])
def test_unrelated_key_gets_no_hint(key):
    with pytest.raises(InputError, match="unknown key") as error:
        load_net("default", {key: 1})
    assert "Did you mean" not in str(error.value)
