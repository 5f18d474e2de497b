"""Loading data for a trained model, by default from the dataset that its run trained on.

The tasks are imported only where they are needed, so that `predict` starts quickly.
"""

import logging
import os
from dataclasses import replace
from typing import Any

import numpy as np

from mnistlm.datasets import (
    BUNDLED,
    ClassificationSplit,
    Data,
    DataOptions,
    PredictionInputs,
    load_dataset,
    load_prediction_inputs,
    load_split,
    load_train_and_holdout,
)
from mnistlm.datasets.source import ALL, TRAIN
from mnistlm.datasets.splits import MNIST_FINGERPRINT
from mnistlm.errors import InputError
from mnistlm.imaging import MNIST_CONFIG, PreprocessConfig
from mnistlm.models import AnyModel
from mnistlm.models.model import require_classifier
from mnistlm.spec import Net
from mnistlm.training.run_metadata import DataSourceConfig, RunMetadata, get_data_location
from mnistlm.utils.diagnostics import Diagnostic, DiagnosticLogger

logger = logging.getLogger(__name__)


class MnistAssumed(Diagnostic, frozen=True):
    """A model with MNIST's classes and preprocessing has no dataset fingerprint."""

    def format_message(self) -> str:
        return "This model does not record its data. It takes MNIST's, so that is used."


class ModelDataLoader:
    """Loads images and dataset splits with one model's preprocessing and classes.

    Args:
        model: The model that the data is for.
        metadata: Its run's metadata, which locates the training dataset, or None.
        diagnostic_logger: Receives what was inferred about the data.
    """

    def __init__(
        self, model: AnyModel, metadata: RunMetadata | None, diagnostic_logger: DiagnosticLogger
    ) -> None:
        self._model = model
        self._metadata = metadata
        self._diagnostic_logger = diagnostic_logger

    def load_inputs(self, images: Any, options: DataOptions) -> PredictionInputs:
        """Preprocess unlabelled images or files. An unreadable file is listed in `problems`."""
        require_classifier(self._model, "predict")
        if options.images or options.labels:
            raise InputError(
                "the options `images` and `labels` name a dataset's paths, and do not apply to "
                f"unlabelled inputs; got {options.images or options.labels}"
            )
        inputs = load_prediction_inputs(images, self._model.preparation, options)
        self._diagnostic_logger.log_once(inputs.diagnostics)
        return inputs

    def load_inputs_or_raise(self, images: Any, options: DataOptions) -> PredictionInputs:
        """Like `load_inputs`, but raise InputError for the first unreadable file."""
        inputs = self.load_inputs(images, options)
        if inputs.problems:
            _, message = inputs.problems[0]
            raise InputError(message)
        return inputs

    def load_split(
        self, data: Data, split: str | None, options: DataOptions, max_count: int | None = None
    ) -> ClassificationSplit:
        """Load a split of `data`, or of the run's dataset if neither it nor `options` names one.

        With `split=None`, the split is one that was not trained on, if there is any. With
        `max_count`, image files beyond that number may be skipped.
        """
        loaded_split, diagnostics = load_split(
            **self._resolve_source(data, options), split=split, max_count=max_count
        )
        self._diagnostic_logger.log(diagnostics)
        return loaded_split

    def load_train_and_holdout(
        self, data: Data, options: DataOptions
    ) -> tuple[ClassificationSplit, ClassificationSplit | None]:
        """Load the training split, and a split that is disjoint from it, if there is any."""
        source = self._resolve_source(data, options)
        train_split, holdout, diagnostics = load_train_and_holdout(**source)
        self._diagnostic_logger.log(diagnostics)
        return train_split, holdout

    def load_samples(
        self, data: Any, options: DataOptions, max_count: int | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return preprocessed images, and class indices or None, to compute derivatives on.

        An array of images or a pair (images, labels) is used whole and in order, even if training
        held a part of it out. Of any other dataset, the training split is used.
        """
        if hasattr(data, "__array__"):
            return self.load_inputs_or_raise(data, options).images, None
        is_single_pair = isinstance(data, tuple | list) and not all(
            isinstance(part, tuple) for part in data
        )
        loaded_split = self.load_split(data, ALL if is_single_pair else TRAIN, options, max_count)
        return loaded_split.images, loaded_split.labels

    def _resolve_source(self, data: Data, options: DataOptions) -> dict[str, Any]:
        """Return the keyword arguments of `datasets.load_split` that identify the dataset."""
        from mnistlm.training.tasks import get_task

        model = self._model
        model_input = get_task(model.members[0].net).get_model_input(model)
        metadata = self._metadata
        data = options.resolve_data(data)
        uses_run_dataset = data is None
        if uses_run_dataset:
            metadata = self._locate_run_dataset()
            data = metadata.origin.data
            if data != BUNDLED:
                logger.info(f"Using the run's data: {data}")
        run_description = None
        if metadata and metadata.description:
            digests = metadata.description.holdout_digests
            model_input = replace(model_input, holdout_digests=digests)
        if metadata and metadata.origin.data and get_data_location(data) == metadata.origin.data:
            fingerprint = model_input.fingerprint or metadata.fingerprint
            model_input = replace(model_input, fingerprint=fingerprint)
            options = options.with_defaults(metadata.origin.options)
            run_description = metadata.description
        return {
            "data": data,
            "model_input": model_input,
            "options": options,
            "run_description": run_description,
            "include_siblings": uses_run_dataset,
        }

    def _locate_run_dataset(self) -> RunMetadata:
        """Return metadata whose `origin.data` is the model's own dataset, or raise InputError."""
        from mnistlm.training.replay import DIGITS

        model = self._model
        metadata = self._metadata
        if metadata and metadata.origin.data:
            location = metadata.origin.data
            if location != BUNDLED and not os.path.exists(location):
                raise InputError(f"The run's data, {location}, is no longer there. Give --data.")
            return metadata
        fingerprint = metadata.fingerprint if metadata else model.dataset_fingerprint
        if fingerprint is None and model.preparation == MNIST_CONFIG and model.classes == DIGITS:
            self._diagnostic_logger.log([MnistAssumed()])
        elif fingerprint != MNIST_FINGERPRINT:
            raise InputError(
                "This model was not trained on MNIST, and only its run directory records where its "
                f"data is. Give --data (data= in Python); '{BUNDLED}' names the bundled dataset."
            )
        return RunMetadata(DataSourceConfig(BUNDLED))


def load_preview_samples(
    net: Net, data: Data, options: DataOptions
) -> tuple[ClassificationSplit, PreprocessConfig]:
    """Return the training split as `net` would get it before augmentation, and its config."""
    from mnistlm.training.tasks import get_task

    task = get_task(net)
    dataset = load_dataset(options.resolve_data(data), task.get_input_constraints(), options)
    return task.prepare_split(dataset.train, dataset.classes), dataset.preparation
