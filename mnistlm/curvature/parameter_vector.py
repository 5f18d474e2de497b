"""Conversion between a model's named tensors and one flat parameter vector."""

import numpy as np

from mnistlm.engine import Tensors
from mnistlm.errors import InputError, format_suggestion
from mnistlm.models import Model


def select_layer_masks(model: Model, layer: str | None) -> Tensors:
    """Return the masks of the trainable entries of one layer, or of all if `layer` is None."""
    masks = model.trainable_masks
    if layer is None:
        return masks
    names = [node.name for node in model.net.nodes if node.tensor_shapes]
    if layer not in names:
        raise InputError(f"no layer '{layer}' has weights. {format_suggestion(str(layer), names)}")
    return {name: masks[name] for name in model.net.nodes_by_name[layer].tensor_shapes}


class ParameterVectorizer:
    """Concatenates the tensor entries that boolean masks select, in the order of the masks.

    Attributes:
        masks: The selected entries of each tensor, by name.
        shapes: The shape of each tensor, by name.
        slices: The range that each tensor occupies in the vector, by name.
        size: The length of the vector.
    """

    def __init__(self, masks: Tensors) -> None:
        self.masks = masks
        self.shapes = {name: mask.shape for name, mask in masks.items()}
        self.slices: dict[str, slice] = {}
        self.size = 0
        self._selectors: dict[str, slice | np.ndarray] = {}
        for name, mask in masks.items():
            self._selectors[name] = slice(None) if mask.all() else np.flatnonzero(mask)
            start = self.size
            self.size += int(np.count_nonzero(mask))
            self.slices[name] = slice(start, self.size)

    def flatten(self, tensors: Tensors) -> np.ndarray:
        """Return the selected entries of `tensors` as one vector [size]."""
        return np.concatenate(
            [tensors[name].ravel()[selector] for name, selector in self._selectors.items()]
        )

    def unflatten(self, vector: np.ndarray) -> Tensors:
        """Scatter a vector [size] into float32 tensors. Unselected entries are zero."""
        tensors = {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}
        for name, selector in self._selectors.items():
            tensors[name].reshape(-1)[selector] = vector[self.slices[name]]
        return tensors
