"""Compares an imported model's logits with those that ONNX Runtime computes from the graph."""

from dataclasses import dataclass

import numpy as np
import onnx

from mnistlm.errors import InputError, RunError
from mnistlm.interop.onnx_import.graph_input import GraphInput, ImageLayout
from mnistlm.interop.onnx_import.runtime import run_model
from mnistlm.models import Model
from mnistlm.models.introspection import compute_activations

IMAGE_COUNT = 8
# The largest difference allowed, relative to the largest logit.
FLOAT32_TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 3e-2
PERTURBATION = 1e-5  # relative noise on the pixels, which stands for accumulated rounding errors


@dataclass(frozen=True)
class ReferenceGraph:
    """The original graph, whose input is `scale * pixels / 255 + shift` in `layout`."""

    model: onnx.ModelProto
    graph_input: GraphInput
    layout: ImageLayout
    scale: np.ndarray  # [channel or 1, 1, 1]
    shift: np.ndarray
    logits_name: str

    def compute_logits(self, pixels: np.ndarray) -> np.ndarray:
        """Return [image, output] for pixels in 0..255, as [image, channel, row, column]."""
        graph_input = self.graph_input
        values = (self.scale * pixels / 255 + self.shift).reshape(len(pixels), -1)
        samples = values[:, graph_input.get_indices(self.layout)[0]]
        if graph_input.dtype.kind == "u":
            samples = samples.round()
        batch_size = graph_input.batch_size
        batch_count = -(-len(samples) // batch_size)
        batches = np.resize(
            samples.astype(graph_input.dtype), (batch_count, batch_size, *graph_input.sample_shape)
        )
        outputs = self.model.graph.output
        if self.logits_name not in [output.name for output in outputs]:
            outputs.append(onnx.helper.make_empty_tensor_value_info(self.logits_name))
        feeds = [{graph_input.name: batch} for batch in batches]
        logits = [output for (output,) in run_model(self.model, [self.logits_name], feeds)]
        return np.reshape(logits, (batch_count * batch_size, -1))[: len(pixels)]

    @property
    def tolerance(self) -> float:
        element_types = {tensor.data_type for tensor in self.model.graph.initializer}
        return FLOAT16_TOLERANCE if onnx.TensorProto.FLOAT16 in element_types else FLOAT32_TOLERANCE


def verify_model(model: Model, reference: ReferenceGraph) -> float:
    """Return the largest difference in logits on random images, relative to the largest logit.

    Raises RunError if it exceeds the tolerance. A deep network can amplify rounding errors on
    random images, so those on which ONNX Runtime's own logits are unstable are not compared.
    """
    rng = np.random.default_rng(0)
    shape = (IMAGE_COUNT, *reference.layout.shape)
    densities = np.linspace(0.1, 1, IMAGE_COUNT).reshape(-1, 1, 1, 1)
    pixels = rng.integers(0, 256, shape, np.uint8) * (rng.random(shape) < densities)
    perturbed_pixels = pixels * rng.normal(1, PERTURBATION, shape)
    reference_logits = reference.compute_logits(np.concatenate([pixels, perturbed_pixels]))
    if not np.isfinite(reference_logits).all():
        raise InputError("its outputs in ONNX Runtime contain NaN or infinity")
    expected, perturbed = np.split(reference_logits.astype(float), 2)
    sensitivities = np.abs(perturbed - expected).max(axis=1)
    is_stable = sensitivities <= reference.tolerance * np.abs(expected).max(axis=1)
    if is_stable.any():
        pixels = pixels[is_stable]
        expected = expected[is_stable]
    images = np.moveaxis(pixels, 1, 3).reshape(-1, *model.preparation.shape)
    last_name = model.net.nodes[-1].name
    logits = compute_activations(model, np.ascontiguousarray(images), [last_name], 1)[last_name]
    logits = logits.reshape(len(images), -1)[:, -expected.shape[1] :]  # a single logit is the last
    difference = float(np.abs(logits - expected).max() / (np.abs(expected).max() or 1))
    if not difference <= reference.tolerance:
        raise RunError(
            f"the imported model's logits differ from ONNX Runtime's by {difference:.2g} of the "
            f"largest, and the tolerance is {reference.tolerance:g}, so nothing was imported"
        )
    return difference
