"""The CTC loss against a reference that enumerates every path, and sliding-window inference."""

import numpy as np
import pytest
from helpers.gradients import compute_gradient_sum
from helpers.random_networks import assert_close, make_ctc_problem
from helpers.reference import decode_ctc_path, split_ctc_label

from mnistlm.datasets.text_lines import END_OF_LABEL
from mnistlm.engine import (
    CurvatureSession,
    InferenceSession,
    Samples,
    SlidingWindowSession,
    abi,
    sliding_window_session,
)
from mnistlm.ocr.ctc_decode import compute_text_probability

SEEDS = range(4)
BLANK = 3
CLASS_COUNT = 4  # including the blank


def test_datasets_terminate_labels_as_engine_expects():
    assert END_OF_LABEL == abi.END_OF_LIST


@pytest.mark.parametrize("seed", SEEDS)
def test_scores_losses_and_errors_match_reference(seed):
    problem = make_ctc_problem(seed, sample_count=60)
    reference = problem.reference
    session = InferenceSession(problem.net, problem.tensors, problem.image_size)
    result = session.evaluate(problem.samples, threads=2)
    expected_losses = list(map(reference.compute_sample_loss, problem.images, problem.labels))
    expected_scores = list(map(reference.compute_scores, problem.images))
    np.testing.assert_allclose(result.losses, expected_losses, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(result.scores, expected_scores, rtol=1e-4, atol=1e-6)

    error_mask = problem.samples.get_error_mask(result.predictions)
    for scores, label, is_error in zip(expected_scores, problem.labels, error_mask, strict=True):
        target, ignored_classes = split_ctc_label(label)
        best_path = scores.reshape(-1, CLASS_COUNT).argmax(axis=1)
        assert is_error == (decode_ctc_path(best_path, ignored_classes, BLANK) != target)


@pytest.mark.parametrize("seed", SEEDS)
def test_gradient_matches_reference_at_any_batch_size(seed):
    problem = make_ctc_problem(seed, sample_count=21)
    reference = problem.reference
    expected = sum(map(reference.compute_gradient, problem.images, problem.labels))
    for batch_size in (1, 7, 32):
        gradient, _ = compute_gradient_sum(problem, batch_size)
        assert_close(gradient, reference.unflatten(expected))


@pytest.mark.parametrize("seed", SEEDS[:2])
@pytest.mark.parametrize("method", ["estimate_hessian_diagonal", "compute_ggn_diagonal"])
def test_curvature_diagonal_matches_reference(seed, method):
    problem = make_ctc_problem(seed, sample_count=3)
    reference = problem.reference
    session = CurvatureSession(problem.net, problem.tensors, problem.image_size)
    expected = np.mean(list(map(getattr(reference, method), problem.images)), axis=0)
    assert_close(getattr(session, method)(problem.samples), reference.unflatten(expected))


def evaluate_wide_line(target):
    """Return the engine's result for one line of 300 frames."""
    problem = make_ctc_problem(1, sample_count=1, width=600)
    labels = np.array([[*target, END_OF_LABEL, END_OF_LABEL]], np.int32)
    session = InferenceSession(problem.net, problem.tensors, problem.image_size)
    return session.evaluate(Samples.from_arrays(problem.images, labels), threads=1)


def test_long_target_does_not_underflow():
    target = np.random.default_rng(0).integers(0, 3, 120)
    result = evaluate_wide_line(target)
    probability = compute_text_probability(target, result.scores.reshape(-1, CLASS_COUNT))
    assert probability < 1e-50
    assert result.losses[0] == pytest.approx(-np.log(probability), rel=1e-5)
    assert result.predictions[0] == 1


def test_target_too_long_for_frames_has_no_loss():
    result = evaluate_wide_line([1] * 200)  # with blanks between repeats, it needs 399 frames
    assert result.losses[0] == 0
    assert result.predictions[0] == 1


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_sliding_windows_match_scores_of_whole_line(seed, monkeypatch):
    problem = make_ctc_problem(seed, sample_count=1, width=300)
    (line,) = problem.images
    expected = problem.reference.compute_scores(line).reshape(-1, CLASS_COUNT)
    monkeypatch.setattr(sliding_window_session, "WINDOW_WIDTHS", (32, 48))
    session = SlidingWindowSession(problem.net, problem.tensors)
    (scores,) = session.predict_frames([line], 2)
    assert len(scores) >= len(expected)
    # The last two frames also see the window's padding.
    np.testing.assert_allclose(scores[: len(expected) - 2], expected[:-2], rtol=1e-4, atol=1e-6)
    for batched_scores in session.predict_frames([line] * 12, 2):
        np.testing.assert_array_equal(batched_scores, scores)
