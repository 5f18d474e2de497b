"""Removes the channels that pruning has disconnected, without changing the network's outputs."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from mnistlm.compression.channel_groups import find_channel_groups, mixes_channels
from mnistlm.engine import Samples, Tensors
from mnistlm.models import Model
from mnistlm.spec import INPUT, Node
from mnistlm.spec.layers import Layer


def remove_dead_channels(model: Model) -> Model:
    """Shrink the network until nothing changes, as one removal can disconnect another channel."""
    while True:
        constants = _find_constant_channels(model)
        keep_masks = _select_channels(model, constants)
        if all(mask.all() for mask in keep_masks.values()):
            return _update_connection_tables(model)
        model = _remove_channels(model, keep_masks, constants)


def split_by_input_channel(tensor: np.ndarray, node: Node) -> np.ndarray:
    """Reshape an array like a layer's weights to [output, input channel of its group, tap]."""
    return tensor.reshape(node.shape[0], node.input_shape[0] // node.groups, -1)


def _get_channel_weights(model: Model, node: Node) -> np.ndarray:
    return split_by_input_channel(model.tensors[f"{node.name}.weight"], node)


def _find_constant_channels(model: Model) -> Tensors:
    """Return, by layer name, each channel's value if it is equal for all images and positions.

    Any other channel has NaN.
    """
    varies = {INPUT: np.ones(model.net.channels, bool)}
    for node in model.net.nodes:
        varies[node.name] = _find_varying_outputs(
            model, node, [varies[name] for name in node.inputs]
        )
    constants = {name: np.full(len(mask), np.nan, np.float32) for name, mask in varies.items()}
    names = tuple(name for name, mask in varies.items() if not mask.all())
    if names:
        blank_image = Samples.from_arrays(np.zeros((1, *model.preparation.shape), np.uint8))
        activations = model.inference_session.compute_activations(blank_image, layers=names)
        for name, values in activations.items():
            constants[name] = np.where(varies[name], np.nan, values[0, :, 0, 0])
    return constants


def _find_varying_outputs(model: Model, node: Node, inputs_vary: list[np.ndarray]) -> np.ndarray:
    """Return bool [channel]: whether an output may depend on the image or on the position."""
    is_padded = any(node.padding)
    if node.layer_type == "concat":
        return np.concatenate(inputs_vary)
    if node.layer.is_channelwise:
        averages_padding = is_padded and node.layer_type == "average-pool"
        return np.any(inputs_vary, axis=0) | (averages_padding and node.count_include_pad)
    if not node.is_matrix or node.has_untied_bias:
        return np.ones(node.shape[0], bool)
    is_connected = _get_channel_weights(model, node).any(axis=2)
    is_connected = is_connected.reshape(node.groups, -1, is_connected.shape[1])
    input_varies = inputs_vary[0].reshape(node.groups, 1, -1) | is_padded
    return (is_connected & input_varies).any(axis=2).ravel()


def _select_channels(model: Model, constants: Tensors) -> Tensors:
    """Return, by layer name, a bool mask of the channels that must stay."""
    groups = find_channel_groups(model.net)
    is_needed = ~groups.is_removable
    for node in model.net.nodes:
        if not (mixes_channels(node) and node.is_matrix):
            continue
        values = constants[node.inputs[0]]
        # Next to padding of another value, a constant's effect differs at the borders.
        is_foldable = values == node.padding_value if any(node.padding) else ~np.isnan(values)
        if not node.has_bias:
            is_foldable &= values == 0
        is_read = _get_channel_weights(model, node).any(axis=(0, 2))
        is_needed[groups.indices[node.inputs[0]][is_read & ~is_foldable]] = True
    for indices in groups.indices.values():
        if not is_needed[indices].any():
            is_needed[indices[0]] = True
    return {name: is_needed[indices] for name, indices in groups.indices.items()}


def _remove_channels(model: Model, keep_masks: Tensors, constants: Tensors) -> Model:
    """Drop the channels outside `keep_masks`. Constant ones go into their consumers' biases."""
    tensors = dict(model.tensors)
    layers = []
    for node in model.net.nodes:
        if mixes_channels(node) and node.is_matrix:
            input_name = node.inputs[0]
            tensors |= _remove_inputs(model, node, keep_masks[input_name], constants[input_name])
        keep_mask = keep_masks[node.name]
        layer = node.layer
        if node.is_matrix or node.layer.is_channelwise:
            tensors |= {name: tensors[name][keep_mask] for name in node.tensor_shapes}
            layer = layer.with_output_count(int(keep_mask.sum()))  # resets `connect`
        if node.groups > 1:
            group_count = int(keep_mask.reshape(node.groups, -1)[:, 0].sum())
            layer = structs.replace(layer, groups=group_count)
        layers.append(layer)
    return _replace_layers(replace(model, tensors=tensors), layers)


def _remove_inputs(model: Model, node: Node, keep_mask: np.ndarray, values: np.ndarray) -> Tensors:
    """Return the layer's tensors for the input channels in `keep_mask`."""
    weight_name, bias_name = f"{node.name}.weight", f"{node.name}.bias"
    weights = _get_channel_weights(model, node)
    kernel_shape = node.tensor_shapes[weight_name][2:]  # empty for a dense layer
    tensors = {weight_name: weights[:, keep_mask].reshape(len(weights), -1, *kernel_shape)}
    if node.has_bias:
        is_folded = ~keep_mask & ~np.isnan(values)
        bias_change = weights[:, is_folded].sum(axis=2) @ values[is_folded]
        tensors[bias_name] = (model.tensors[bias_name].T + bias_change).T
    return tensors


def _update_connection_tables(model: Model) -> Model:
    """Set each convolution's `connect` to the channel pairs that have a nonzero weight."""
    layers = []
    for node in model.net.nodes:
        layer = node.layer
        if node.connection_table is not None and node.groups == 1:
            table = np.array(_get_channel_weights(model, node).any(axis=2))
            table[:, 0] |= ~table.any(axis=1)  # a spec requires an input for each output channel
            input_lists = tuple(tuple(np.flatnonzero(row).tolist()) for row in table)
            layer = structs.replace(layer, connect=None if table.all() else input_lists)
        layers.append(layer)
    return _replace_layers(model, layers)


def _replace_layers(model: Model, layers: list[Layer]) -> Model:
    spec = structs.replace(model.net.spec, layers=tuple(layers))
    return replace(model, net=model.net.with_spec(spec))
