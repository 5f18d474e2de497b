"""A scikit-learn estimator that trains a mnistlm network."""

import dataclasses
from numbers import Integral
from typing import Any, Self

import numpy as np

from mnistlm.api import create_resolver, pin_distortion
from mnistlm.datasets import DataOptions, load_dataset
from mnistlm.datasets.labels import format_class_name
from mnistlm.errors import require_extra
from mnistlm.imaging import preprocess_images
from mnistlm.imaging.arrays import to_image_batch
from mnistlm.recogniser import Recogniser
from mnistlm.spec import Settings, SpecSource
from mnistlm.spec.arguments import build_settings
from mnistlm.training.config import resolve_config
from mnistlm.training.loop import train_on_dataset
from mnistlm.training.run_summary import log_config_changes, log_dataset_summary
from mnistlm.training.tasks import get_task
from mnistlm.utils.cpu import resolve_thread_count

with require_extra("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

MIN_SCORE = 1e-12  # a squared-error model's scores can be negative, and probabilities cannot
SEED_LIMIT = 1 << 30  # exclusive, for a seed that is drawn from a RandomState


class Classifier(ClassifierMixin, BaseEstimator):
    """A convolutional network, for images or for rows that are flattened images.

    Args:
        spec: A preset's name, a spec file, or a dict of spec keys.
        epochs, batch_size, rate: The spec's `train` keys of those names.
        distort: True or False turns the spec's augmentation on or off, as in `mnistlm.train`.
        settings: Any spec keys, by dotted name, as in {"distort.rotation": 5}.
        image_shape: (height, width) or (height, width, 3), for rows that are not square images.
        pixel_range: The values of black and of white. By default they are inferred.
        random_state: The run's seed.
        threads: The number of workers; all cores by default. The result does not depend on it.

    Attributes:
        classes_: The labels, with the type that `fit` was given.
        model_: The trained `Recogniser`.
    """

    def __init__(
        self,
        spec: SpecSource = "fast",
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        rate: float | None = None,
        distort: bool | None = None,
        settings: Settings | None = None,
        image_shape: tuple[int, ...] | None = None,
        pixel_range: tuple[float, float] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        threads: int | None = None,
    ) -> None:
        self.spec = spec
        self.epochs = epochs
        self.batch_size = batch_size
        self.rate = rate
        self.distort = distort
        self.settings = settings
        self.image_shape = image_shape
        self.pixel_range = pixel_range
        self.random_state = random_state
        self.threads = threads

    def fit(self, X: Any, y: Any) -> Self:
        """Train a new network on all of X."""
        X, y = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(y)
        classes, class_indices = np.unique(y, return_inverse=True)
        resolver = create_resolver(self.spec, self._build_settings())
        if self.distort:
            resolver = pin_distortion(resolver)
        get_task(resolver.load_network()).require_classification("Classifier")
        dataset = load_dataset(
            (self._reshape_rows(X), class_indices),
            resolver.get_input_constraints(),
            self._get_data_options(),
            create_holdout=False,
        )
        log_dataset_summary(dataset.description)
        class_names = tuple(map(format_class_name, classes.tolist()))
        dataset = dataclasses.replace(dataset, classes=class_names)
        thread_count = resolve_thread_count(self.threads)
        config = resolve_config(resolver, dataset, thread_count)
        log_config_changes(config)
        result = train_on_dataset(config.net, dataset, thread_count, validate=False)
        self.classes_ = classes
        self.model_ = Recogniser(result.model, self.threads)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return float64 [image, class], in the order of `classes_`. Each row sums to 1."""
        scores = self._predict_scores(X).astype(float).clip(MIN_SCORE)
        return scores / scores.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return one of `classes_` for each image, even for a blank one."""
        class_indices = self._predict_scores(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _predict_scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        X = validate_data(self, X, allow_nd=True, reset=False)
        model = self.model_.model
        config = model.preparation
        batch, _ = to_image_batch(
            self._reshape_rows(X), config.expected_sizes, "X", label_count=len(X)
        )
        overrides = self._get_data_options().get_overrides()
        images = preprocess_images(batch, config, overrides, "X").images
        return model.predict_scores(images, resolve_thread_count(self.threads))

    def _reshape_rows(self, X: np.ndarray) -> np.ndarray:
        return X.reshape(len(X), *self.image_shape) if self.image_shape else X

    def _get_data_options(self) -> DataOptions:
        return DataOptions.from_keywords({"pixel_range": self.pixel_range})

    def _build_settings(self) -> Settings:
        """Return the parameters as spec keys. A "train.seed" setting overrides `random_state`."""
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(SEED_LIMIT)
        return build_settings(
            {"train.seed": seed, **(self.settings or {})},
            distort=self.distort,
            epochs=self.epochs,
            batch_size=self.batch_size,
            rate=self.rate,
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags
