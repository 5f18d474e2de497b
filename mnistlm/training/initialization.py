"""Random initial weights."""

import numpy as np

from mnistlm.datasets import Dataset
from mnistlm.engine import Tensors
from mnistlm.models import Model
from mnistlm.models.model import is_weight
from mnistlm.spec import Net, Node

RECTIFIERS = ("relu", "relu6", "leaky-relu", "gelu", "silu")  # they pass about half of the variance
INITIALIZATION_STREAM = 0  # distinguishes this random stream from the others of the same seed


def create_untrained_model(net: Net, dataset: Dataset) -> Model:
    """Return a model with initial weights, and the classes and preprocessing of `dataset`."""
    return Model(
        net,
        initialize_tensors(net),
        dataset.classes,
        dataset.preparation,
        dataset_fingerprint=dataset.fingerprint,
    )


def initialize_tensors(net: Net) -> Tensors:
    """Draw float32 weights and biases as `train.init`, `train.init_scale` and `train.seed` say."""
    train = net.spec.train
    rng = np.random.default_rng([train.seed, INITIALIZATION_STREAM])
    tensors = {}
    for node in net.nodes:
        for name, mask in node.masks.items():
            if train.init.startswith("uniform"):
                noise = rng.uniform(-1, 1, mask.shape)
            else:
                noise = rng.standard_normal(mask.shape)
            if train.init == "auto":
                noise = node.layer.get_initial_weights(node, noise)
            scale = train.init_scale * _compute_scale(node, name, train.init)
            tensors[name] = (noise * mask * scale).astype(np.float32)
    return tensors


def _compute_scale(node: Node, tensor_name: str, scheme: str) -> np.ndarray | float:
    """Return the factor on unit noise, which broadcasts against the tensor."""
    if scheme in ("uniform", "normal"):
        return 1.0
    fan_in = node.layer.get_fan_in(node)
    if scheme == "uniform-fan-in":
        return 1 / fan_in if is_weight(tensor_name) else 1 / np.ravel(fan_in)
    if not is_weight(tensor_name):
        return 0.0
    gain = 2 if scheme == "auto" and node.activation in RECTIFIERS else 1
    return np.sqrt(gain / fan_in)
