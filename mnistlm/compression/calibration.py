"""The training samples on which compression measures a model's activations and curvature."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, prod

import numpy as np

from mnistlm.curvature.session import select_random_samples
from mnistlm.engine import Samples
from mnistlm.models import Model
from mnistlm.spec import Spec
from mnistlm.training.lr_schedule import compute_epoch_count

CHUNK_FLOATS = 1 << 22  # bounds the activations, or the Hessians, that are in memory at once


def get_trained_severity(spec: Spec, sample_count: int) -> float:
    """Return the peak augmentation severity with which `spec` trained on `sample_count` samples.

    It is 0 if every epoch was one of `distort.clean_epochs`, and for an imported model.
    """
    has_augmented_epochs = compute_epoch_count(spec, sample_count) > spec.distort.clean_epochs
    return spec.distort.severity if has_augmented_epochs else 0.0


@dataclass(frozen=True)
class CalibrationData:
    """Preprocessed training images. Half of the samples drawn from them are augmented."""

    images: np.ndarray  # uint8 [sample, *image shape]
    seed: int
    threads: int

    def get_severity(self, model: Model) -> float:
        """Return the severity of the model's curvature estimates, capped at that of training."""
        spec = model.net.spec
        return get_trained_severity(spec, len(self.images)) * min(spec.hessian.severity, 1.0)

    def iterate_activations(
        self, models: list[Model], layer_names: tuple[str, ...], sample_count: int
    ) -> Iterator[list[dict[str, np.ndarray]]]:
        """Run the same samples through each model, in chunks.

        Yields one dict per model, from layer name to [channel, row, column, sample].
        """
        nodes = models[0].net.nodes
        max_units = max(prod(shape) for node in nodes for shape in (node.input_shape, node.shape))
        chunk_size = max(CHUNK_FLOATS // max_units // len(layer_names), 1)
        for samples, severity in self._draw_samples(sample_count, self.get_severity(models[0])):
            for chunk in samples.split_into_chunks(chunk_size):
                yield [
                    self._compute_activations(model, chunk, severity, layer_names)
                    for model in models
                ]

    def _compute_activations(
        self, model: Model, samples: Samples, severity: float, layer_names: tuple[str, ...]
    ) -> dict[str, np.ndarray]:
        session = model.inference_session
        activations = session.compute_activations(samples, severity, layer_names, self.threads)
        return {name: np.moveaxis(values, 0, 3) for name, values in activations.items()}

    def _draw_samples(self, count: int, severity: float) -> Iterator[tuple[Samples, float]]:
        """Yield (samples, severity). A small set reaches `count` by repeated augmentation."""
        clean_count = ceil(count / 2) if severity else count
        clean_samples = select_random_samples(self.images, clean_count, self.seed)
        yield clean_samples, 0.0
        drawn_count = len(clean_samples)
        while severity and drawn_count < count:
            seed = self.seed + drawn_count
            samples = select_random_samples(self.images, count - drawn_count, seed)
            yield samples, severity
            drawn_count += len(samples)
