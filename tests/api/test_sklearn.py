"""The scikit-learn estimator."""

import numpy as np
import pytest

pytest.importorskip("sklearn")
import joblib
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import mnistlm
from mnistlm.sklearn import Classifier

SAMPLE_COUNT = 600


@pytest.fixture(scope="module")
def rows(mnist):
    return mnist.images[:SAMPLE_COUNT].reshape(SAMPLE_COUNT, -1)


@pytest.fixture(scope="module")
def digits(mnist):
    return mnist.labels[:SAMPLE_COUNT]


@pytest.mark.parametrize(
    "classes", [np.arange(10) * 7 - 20, np.arange(10.0), np.array(list("jihgfedcba"), object)]
)
def test_predict_returns_labels_of_the_fitted_type(rows, digits, classes):
    labels = classes[digits]
    estimator = Classifier("fast", epochs=5).fit(rows[:400], labels[:400])
    predicted = estimator.predict(rows[400:])
    probabilities = estimator.predict_proba(rows[400:])
    assert predicted.dtype == labels.dtype
    assert (predicted == labels[400:]).mean() > 0.8
    np.testing.assert_array_equal(estimator.classes_[probabilities.argmax(axis=1)], predicted)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert estimator.model_.predict(rows[400:].reshape(-1, 28, 28)).matches(predicted).all()
    assert estimator.predict(rows[400:401]) == predicted[0]
    assert estimator.predict(np.zeros_like(rows[:1]))[0] in classes


@pytest.mark.parametrize("distort", [None, True, False])
def test_fit_gives_the_same_weights_as_train(rows, digits, distort):
    pair = rows.reshape(-1, 28, 28), digits
    estimator = Classifier("fast", epochs=1, distort=distort, random_state=4).fit(*pair)
    expected = mnistlm.train("fast", data=(pair, pair), epochs=1, distort=distort, seed=4)
    np.testing.assert_equal(estimator.model_.tensors, expected.tensors)


def test_grid_search_result_survives_joblib_round_trip(rows, digits, tmp_path):
    grid = {"rate": np.array([1e-7, 0.002]), "epochs": np.array([3])}
    search = GridSearchCV(Classifier("fast"), grid, cv=2, error_score="raise").fit(rows, digits)
    assert search.best_params_["rate"] == 0.002
    assert search.best_score_ > 0.7
    joblib.dump(search, tmp_path / "search.joblib")
    loaded = joblib.load(tmp_path / "search.joblib")
    np.testing.assert_array_equal(loaded.predict_proba(rows), search.predict_proba(rows))
    with pytest.raises(NotFittedError):
        clone(search.best_estimator_).predict(rows)
    with pytest.raises(ValueError, match="784 features"):
        search.predict(rows[:, :729])


@pytest.mark.parametrize("scaler", [None, MinMaxScaler(), StandardScaler()])
def test_pipeline_learns_scaled_sklearn_digits(scaler):
    features, labels = load_digits(return_X_y=True)
    pipeline = make_pipeline(scaler, Classifier("fast", epochs=5))
    scores = cross_val_score(pipeline, features[:800], labels[:800], cv=2, error_score="raise")
    assert scores.mean() > 0.8


def test_image_shape_reshapes_rows_of_non_square_images(rows, digits):
    cropped_rows = rows.reshape(-1, 28, 28)[:, :, 4:24].reshape(SAMPLE_COUNT, -1)
    estimator = Classifier(image_shape=(28, 20), epochs=4).fit(cropped_rows, digits)
    assert estimator.score(cropped_rows, digits) > 0.8
