"""The metrics of classifiers and of CTC models."""

import numpy as np
import pytest
from helpers.text_lines import write_line_dataset
from scipy.stats import binomtest

import mnistlm
from mnistlm.evaluation.classification import ImagesLookTransposed
from mnistlm.evaluation.metrics import compute_rejection_curve
from mnistlm.training.tasks import get_task


def test_classifier_metrics_agree_with_predictions(trained_run_directory, mnist):
    model = mnistlm.load(trained_run_directory)
    images = mnist.images[-1000:]
    labels = mnist.labels[-1000:]
    result = model.evaluate(images, labels)
    prediction = model.predict(images)
    error_indices = np.flatnonzero(prediction.indices != labels)
    assert [mistake.index for mistake in result.mistakes] == error_indices.tolist()
    assert result.errors == len(error_indices) > 0
    expected_loss = -np.log(prediction.scores[np.arange(1000), labels]).mean()
    assert result.loss == pytest.approx(expected_loss, 1e-4)
    assert np.sum(result.confusion, axis=1).tolist() == np.bincount(labels).tolist()
    expected_interval = binomtest(result.errors, 1000).proportion_ci(method="wilson")
    assert result.interval == pytest.approx(expected_interval)
    assert result.by_class[3].precision == np.mean(labels[prediction.indices == 3] == 3)
    assert result.by_class[3].recall == np.mean(prediction.indices[labels == 3] == 3)
    assert result.rejection[-1].error_rate < result.rejection[0].error_rate == result.error_rate
    np.testing.assert_allclose(model.predict(images[5]).scores, prediction.scores[5:6], atol=1e-5)


def test_evaluation_diagnoses_transposed_images(trained_run_directory, mnist):
    model = mnistlm.load(trained_run_directory).model
    task = get_task(model.net)
    split = mnist.take(np.arange(200))
    assert task.evaluate(model, split, 1).diagnostics == []
    split.images = np.ascontiguousarray(split.images.swapaxes(1, 2))
    assert task.evaluate(model, split, 1).diagnostics == [ImagesLookTransposed()]


@pytest.mark.parametrize("seed", range(3))
def test_rejection_curve_matches_thresholding(seed):
    rng = np.random.default_rng(seed)
    confidences = rng.random(50)
    error_mask = rng.random(50) > confidences
    curve = compute_rejection_curve(confidences, error_mask, (0.0, 0.01, 0.1, 0.5))
    assert [point.rejected_count for point in curve] == [0, 5, 25]
    for point in curve:
        is_accepted = confidences >= point.threshold
        assert point.rejected_count == (~is_accepted).sum()
        assert point.error_rate == error_mask[is_accepted].mean()


def test_sequence_metrics_ignore_characters_that_no_label_has(run_cli_subprocess, tmp_path):
    manifest = write_line_dataset(tmp_path, ["12.50", "345", "678"], ["1250", "345", "6798"])
    result = run_cli_subprocess.json("evaluate", "reader", "--data", manifest)
    assert (result["errors"], result["exact_errors"], result["character_errors"]) == (1, 2, 1)
    assert result["mistakes"][0]["predicted"] == "678"
