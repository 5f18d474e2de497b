"""`predict` and its result."""

import json
import pickle

import numpy as np
import pytest

import mnistlm


@pytest.fixture
def model(trained_run_directory):
    return mnistlm.load(trained_run_directory)


def test_comparing_labels_with_numbers_raises_type_error(model, mnist):
    labels = model.predict(mnist.images[:50]).labels
    digits = mnist.labels[:50]
    for compare in (
        lambda: np.array(labels) == digits,
        lambda: digits != np.asarray(labels),
        lambda: labels == digits,
        lambda: labels == digits.tolist(),
        lambda: labels[0] == digits[0],
    ):
        with pytest.raises(TypeError, match=r"prediction\.matches"):
            compare()


def test_matches_accepts_labels_of_any_type(model, mnist):
    prediction = model.predict(mnist.images[:50])
    digits = mnist.labels[:50]
    is_correct = prediction.indices == digits
    assert is_correct.mean() > 0.8
    for labels in digits, digits.astype(float), digits.astype(str), digits.tolist():
        np.testing.assert_array_equal(prediction.matches(labels), is_correct)
    np.testing.assert_array_equal(np.array(prediction.labels, int) == digits, is_correct)
    np.testing.assert_array_equal(np.array(prediction.labels) == digits.astype(str), is_correct)


def test_labels_serialize_as_plain_strings(model, mnist):
    labels = model.predict(mnist.images[:50]).labels
    assert json.loads(json.dumps(labels)) == labels
    assert b"mnistlm" not in pickle.dumps(labels)


def test_min_score_withholds_labels_of_low_scores(model, mnist):
    images = np.concatenate([mnist.images[:40], np.zeros((1, 28, 28), np.uint8)])
    prediction = model.predict(images)
    filtered = prediction.with_min_score(float(np.median(prediction.scores[:40].max(axis=1))))
    assert filtered.doubtful.sum() == 20
    assert not filtered.doubtful[-1]
    assert not prediction.doubtful.any()
    is_withheld = [label is None for label in filtered.labels]
    np.testing.assert_array_equal(is_withheld, filtered.doubtful | filtered.blank)


def test_repeated_predictions_log_each_kind_of_warning_once(model, mnist, caplog):
    for count in 1, 2, 3:
        model.predict(255 - mnist.images[:count])
    assert len(caplog.records) == 1
    assert "inverted" in caplog.text
    model.predict(mnist.images[:2] / 255)
    assert len(caplog.records) == 2


@pytest.mark.parametrize("is_fine_tuned", [False, True])
@pytest.mark.parametrize(("level", "uniform_count"), [(0, 100), (0, 35), (3, 100)])
def test_predict_agrees_with_evaluate_on_a_class_of_empty_images(
    model, small_spec_path, mnist, level, uniform_count, is_fine_tuned
):
    empty_images = np.random.default_rng(0).integers(0, 6, (100, 28, 28), np.uint8)
    empty_images[:uniform_count] = level
    images = np.concatenate([mnist.images[:300], empty_images])
    labels = np.array([*mnist.labels[:300].astype(str), *["empty"] * 100])
    source = {"start_from": model} if is_fine_tuned else {"spec": "fast"}
    trained = mnistlm.train(data=((images, labels), (images, labels)), epochs=2, **source)
    prediction = trained.predict(images)
    assert None not in prediction.labels
    assert (~prediction.matches(labels)).sum() == trained.evaluate(images, labels).errors


def test_evaluate_warns_about_blank_images_that_predict_withholds(model, mnist, caplog):
    images = mnist.images[:20].copy()
    images[:3] = 0
    model.evaluate(images, mnist.labels[:20])
    assert "3 blank images" in caplog.text
    assert model.predict(images).blank.sum() == 3


def test_predict_rejects_a_label_file(model, mnist):
    with pytest.raises(mnistlm.InputError, match=r"labels\.csv"):
        model.predict(mnist.images[:2], labels="labels.csv")
