"""Replacing a model's tensors, and reading its layers' activations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mnistlm.engine import Samples, Tensors
from mnistlm.errors import InputError, format_suggestion
from mnistlm.models.model import Model
from mnistlm.models.serialization import validate_tensors
from mnistlm.spec import INPUT
from mnistlm.spec.network import INPUT_NAME
from mnistlm.utils.diagnostics import Diagnostic


class MaskedValuesIgnored(Diagnostic, frozen=True):
    """New tensors had nonzero values for connections that are masked out."""

    def format_message(self) -> str:
        return "Values were given for absent or pruned connections. Those stay zero."


def replace_tensors(
    model: Model, new_tensors: Tensors, is_pruned: bool | None
) -> tuple[Model, list[Diagnostic]]:
    """Return a copy of `model` with `new_tensors`, which are zeroed outside their masks.

    `is_pruned=True` marks every zero weight as pruned, False unmasks the pruned weights, and None
    keeps the model's setting.
    """
    masks = model.net.masks if is_pruned is False else model.trainable_masks
    tensors = dict(model.tensors)
    diagnostics: list[Diagnostic] = []
    for name, tensor in new_tensors.items():
        if name not in masks:
            raise InputError(f"there is no tensor '{name}'. {format_suggestion(str(name), masks)}")
        mask = masks[name]
        if tensor.shape != mask.shape:
            raise InputError(f"{name} must be of shape {mask.shape}, got {tensor.shape}")
        if tensor[~mask].any():
            diagnostics = [MaskedValuesIgnored()]
        tensors[name] = np.where(mask, tensor, 0)
    if is_pruned is None:
        is_pruned = model.is_pruned
    new_model = replace(model, tensors=validate_tensors(masks, tensors), is_pruned=is_pruned)
    return new_model, diagnostics


def compute_activations(
    model: Model, images: np.ndarray, layer_names: Sequence[str], threads: int
) -> Tensors:
    """Return the outputs of `layer_names`, or of all layers if it is empty, by name.

    `images` are preprocessed uint8. An output is [image, channel, row, column], or [image, unit]
    for a dense layer. "input" names the network's input, unless a layer has that name.
    """
    nodes = {node.name: node for node in model.net.nodes if node.codes is None}  # all but rbf
    engine_names = {INPUT_NAME: INPUT} | {name: name for name in nodes}
    for name in layer_names:
        if name not in engine_names:
            suggestion = format_suggestion(name, engine_names)
            raise InputError(f"no layer '{name}' has activations. {suggestion}")
    requested = {name: engine_names[name] for name in layer_names} or engine_names
    outputs = model.inference_session.compute_activations(
        Samples.from_arrays(images), 0, tuple(requested.values()), threads
    )
    activations = {name: outputs[engine_name] for name, engine_name in requested.items()}
    for name in activations.keys() & nodes.keys():
        if nodes[name].layer_type == "dense":
            activations[name] = activations[name][:, :, 0, 0]
    return activations
