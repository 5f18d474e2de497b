"""Zeroes the least salient weights, one by one or in groups, to meet a parameter budget."""

from bisect import bisect_left
from dataclasses import replace
from math import prod

import numpy as np

from mnistlm.compression.channel_groups import ChannelGroups, find_channel_groups, mixes_channels
from mnistlm.compression.channel_removal import remove_dead_channels, split_by_input_channel
from mnistlm.engine import Tensors
from mnistlm.errors import InputError
from mnistlm.models import Model
from mnistlm.spec import Net, Node


def prune_unstructured(model: Model, saliencies: Tensors, max_parameter_count: int) -> Model:
    """Zero the least salient weights, until `max_parameter_count` nonzero parameters remain.

    `saliencies` has an array for each prunable tensor, and each of those keeps its most salient
    weight. All other tensors count in full, as retraining may make their zeros nonzero.
    """
    weight_count = sum(int(np.count_nonzero(model.tensors[name])) for name in saliencies)
    other_count = sum(
        tensor.size for name, tensor in model.tensors.items() if name not in saliencies
    )
    removal_count = max(weight_count + other_count - max_parameter_count, 0)

    scores = {
        name: np.where(model.tensors[name] != 0, saliency, np.inf).ravel()
        for name, saliency in saliencies.items()
    }
    for layer_scores in scores.values():
        _protect_highest_score(layer_scores)
    all_scores = np.concatenate(list(scores.values()))
    removable_count = int(np.isfinite(all_scores).sum())
    if removal_count > removable_count:
        raise InputError(
            f"cannot prune to {max_parameter_count:,} parameters: that would leave a layer with no "
            f"weights. Biases are not removed, so at least "
            f"{weight_count + other_count - removable_count:,} remain. Lower --sparsity."
        )
    is_pruned = np.zeros(len(all_scores), bool)
    is_pruned[np.argsort(all_scores, kind="stable")[:removal_count]] = True
    layer_ends = np.cumsum([len(layer_scores) for layer_scores in scores.values()])
    prune_masks = dict(zip(scores, np.split(is_pruned, layer_ends[:-1]), strict=True))
    return _apply_prune_masks(model, prune_masks)


def prune_structured(
    model: Model, saliencies: Tensors, max_parameter_count: int, shrink: bool
) -> Model:
    """Zero the fewest weight groups that leave at most `max_parameter_count` nonzero parameters.

    A group is one kernel of a convolution, or all of a dense layer's weights from one input
    channel, or one group of a grouped convolution. With `shrink`, the count is that after
    `remove_dead_channels`.
    """
    nodes = [node for node in model.net.nodes if node.is_matrix and not node.frozen]
    savings = _compute_channel_savings(model.net, find_channel_groups(model.net))
    scores = {
        node: _compute_group_scores(model.net, node, saliencies[f"{node.name}.weight"], savings)
        for node in nodes
    }

    def prune_up_to(threshold: float) -> Model:
        prune_masks = {}
        for node, group_scores in scores.items():
            name = f"{node.name}.weight"
            shape = split_by_input_channel(model.tensors[name], node).shape
            prune_masks[name] = np.broadcast_to((group_scores <= threshold)[:, :, None], shape)
        return _apply_prune_masks(model, prune_masks)

    def count_remaining(threshold: float) -> int:
        pruned = prune_up_to(threshold)
        return (remove_dead_channels(pruned) if shrink else pruned).nonzero_parameter_count

    finite_scores = [values[np.isfinite(values)] for values in scores.values()]
    thresholds = np.unique(np.concatenate([[-1.0], *finite_scores]))  # -1 removes nothing
    index = bisect_left(
        thresholds, True, key=lambda threshold: count_remaining(threshold) <= max_parameter_count
    )
    if index == len(thresholds):
        raise InputError(
            f"structured pruning cannot reach {max_parameter_count:,} parameters: at least "
            f"{count_remaining(thresholds[-1]):,} remain. Lower --sparsity or omit --structured."
        )
    return prune_up_to(thresholds[index])


def _compute_channel_savings(net: Net, groups: ChannelGroups) -> Tensors:
    """Return, by layer name, each reader's part of the saving from removing an output channel.

    A channel is removed with the last weights that read it, so those weights share the saving from
    the layers that produce its channel group.
    """
    savings = np.zeros(groups.count)
    reader_counts = np.zeros(groups.count)
    for node in net.nodes:
        if mixes_channels(node):
            np.add.at(reader_counts, groups.indices[node.inputs[0]], 1)
        if not node.layer.is_channelwise:
            saving = _compute_saving(net, node, node.parameter_count / node.shape[0])
            np.add.at(savings, groups.indices[node.name], saving)
    shares = savings / reader_counts.clip(1)
    return {name: shares[indices] for name, indices in groups.indices.items()}


def _compute_group_scores(
    net: Net, node: Node, saliency: np.ndarray, channel_savings: Tensors
) -> np.ndarray:
    """Return saliency per saving, broadcastable to [output, input channel]."""
    channel_saving = channel_savings[node.inputs[0]]
    kernel_saliency = split_by_input_channel(saliency, node).sum(axis=2)
    kernel_size = prod(node.kernel)
    table = node.connection_table
    if node.groups > 1:
        # A group's outputs become constant, which removes its inputs too.
        saving = channel_saving.reshape(node.groups, -1).mean(axis=1)
        scores = kernel_saliency.reshape(node.groups, -1).sum(axis=1) / saving
        _protect_highest_score(scores)
        return scores.repeat(node.shape[0] // node.groups)[:, None]
    if table is not None:
        kernels_per_input = table.sum(axis=0).clip(1)
        saving = _compute_saving(net, node, kernel_size) + channel_saving / kernels_per_input
        scores = np.where(table, kernel_saliency, np.inf) / saving
    else:
        saving = _compute_saving(net, node, node.shape[0] * kernel_size) + channel_saving
        scores = kernel_saliency.sum(axis=0, keepdims=True) / saving
    _protect_highest_score(scores)
    return scores


def _compute_saving(net: Net, node: Node, weight_count: float) -> float:
    """Return the fraction of the net's parameters, plus that of its connections, in some weights.

    Counting both makes the pruned network smaller and faster.
    """
    connection_count = weight_count * prod(node.shape[1:])
    return weight_count / net.parameter_count + connection_count / net.connection_count


def _protect_highest_score(scores: np.ndarray) -> None:
    """Set the highest finite score to infinity, in place, so that the layer keeps some weight."""
    scores.flat[np.where(np.isfinite(scores), scores, -1).argmax()] = np.inf


def _apply_prune_masks(model: Model, prune_masks: Tensors) -> Model:
    """Zero the entries where a mask is True. A mask may have any shape of its tensor's size."""
    tensors = {name: tensor.copy() for name, tensor in model.tensors.items()}
    for name, mask in prune_masks.items():
        tensors[name][mask.reshape(tensors[name].shape)] = 0
    return replace(model, tensors=tensors, is_pruned=True)
