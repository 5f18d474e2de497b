"""Compression uses no augmentation that the model was not trained with."""

from dataclasses import replace

import pytest
from helpers.random_networks import are_weights_identical

import mnistlm
from mnistlm import Recogniser
from mnistlm.spec import apply_settings

COMPRESSORS = {
    "quantize": lambda recogniser, data: recogniser.quantize(4, data),
    "prune": lambda recogniser, data: recogniser.prune(0.5, data, rounds=1, epochs=1),
}


@pytest.fixture(params=COMPRESSORS)
def compress_with(request, trained_run_directory, mnist):
    """A function from spec settings to the tensors of the compressed model."""
    model = mnistlm.load(trained_run_directory).model
    data = mnist.images[:600], mnist.labels[:600]

    def compress_with(settings):
        recogniser = Recogniser(replace(model, net=apply_settings(model.net, settings)), 1)
        return COMPRESSORS[request.param](recogniser, data).tensors

    return compress_with


def test_model_with_only_clean_epochs_is_not_augmented(compress_with):
    expected = compress_with({"distort.severity": 0})
    assert are_weights_identical(compress_with({"distort.clean_epochs": 12}), expected)
    assert not are_weights_identical(compress_with({"distort.clean_epochs": 11}), expected)


def test_calibration_severity_is_capped_at_training_severity(trained_run_directory, mnist):
    model = mnistlm.load(trained_run_directory).model
    stronger = replace(model, net=apply_settings(model.net, {"hessian.severity": 5}))
    data = mnist.images[:600], mnist.labels[:600]
    expected = Recogniser(model).quantize(4, data).tensors
    assert are_weights_identical(Recogniser(stronger).quantize(4, data).tensors, expected)
