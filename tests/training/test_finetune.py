"""Fine-tuning a classifier on new classes."""

import numpy as np
import pytest

import mnistlm


def test_finetuning_adds_class_and_keeps_digits(mnist, digits_npz_path):
    base_model = mnistlm.train("fast", epochs=1)
    mirrored_threes = mnist.images[mnist.labels == 3][:200, :, ::-1]
    ones = mnist.images[mnist.labels == 1]
    data = np.concatenate([mirrored_threes[:20], ones[:20]]), np.array(["E"] * 20 + ["1"] * 20)
    model = mnistlm.train(start_from=base_model, data=data)
    assert model.classes == (*base_model.classes, "E")
    assert model.predict(mirrored_threes[20:]).labels.count("E") > 150
    assert model.evaluate(digits_npz_path).errors < 25


def test_finetuning_on_disjoint_classes_replaces_outputs(trained_run_directory, mnist):
    data = mnist.images[:200], np.array(["even", "odd"])[mnist.labels[:200] % 2]
    model = mnistlm.train(start_from=trained_run_directory, data=data)
    assert model.classes == ("even", "odd")
    assert model.outcome.test_errors < 6


def test_finetuning_rejects_spec_of_another_task(trained_run_directory):
    with pytest.raises(mnistlm.InputError, match="both or neither must be 'ctc'"):
        mnistlm.train("reader", start_from=trained_run_directory)
