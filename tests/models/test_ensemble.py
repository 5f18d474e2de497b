"""Ensembles average their members, and reject incompatible ones."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from msgspec import structs

import mnistlm
from mnistlm import InputError, Recogniser
from mnistlm.models import Ensemble, load_model
from mnistlm.models.summary import summarize_members
from mnistlm.spec.summary import merge_member_summaries


@pytest.fixture(scope="module")
def ensemble(trained_run_directory, small_spec_path, digits_npz_path):
    second_member = mnistlm.train(small_spec_path, data=digits_npz_path, seed=1).model
    return Ensemble((load_model(trained_run_directory), second_member))


def test_ensemble_averages_member_scores(ensemble, mnist):
    images = mnist.images[:50]
    expected = np.mean([member.predict_scores(images, 1) for member in ensemble.members], axis=0)
    np.testing.assert_allclose(Recogniser(ensemble).predict(images).scores, expected, atol=1e-6)


def test_exported_ensemble_gives_same_scores(ensemble, mnist, tmp_path):
    images = mnist.images[:50]
    Recogniser(ensemble).export(tmp_path / "ensemble.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "ensemble.onnx")
    (scores,) = session.run(None, {"pixels": images[:, None].astype(np.float32)})
    np.testing.assert_allclose(scores, ensemble.predict_scores(images, 1), atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123456789")


def test_ensemble_summary_totals_members(ensemble):
    summary = merge_member_summaries(summarize_members(ensemble))
    assert summary["parameters"] == 2 * ensemble.members[0].net.parameter_count
    assert summary["nonzero_parameters"] == ensemble.nonzero_parameter_count
    assert summary["layers"][-1]["name"] == "1/out"


def test_ensemble_rejects_different_classes(ensemble):
    first, second = ensemble.members
    with pytest.raises(InputError, match="model 2 has other classes"):
        Ensemble((first, replace(second, classes=tuple("abcdefghij"))))


def test_ensemble_rejects_different_preprocessing(ensemble):
    first, second = ensemble.members
    preparation = structs.replace(second.preparation, kind="objects")
    with pytest.raises(InputError, match="kind is objects in model 2 and writing in model 1"):
        Ensemble((first, replace(second, preparation=preparation)))
