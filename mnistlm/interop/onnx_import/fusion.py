"""Folds scales, shifts and activations into the neighboring operations, in place."""

import numpy as np

from mnistlm.interop.onnx_import.operations import (
    Operation,
    collapse_constant_axes,
    find_consumers,
)
from mnistlm.spec.values import NON_MONOTONIC_ACTIVATIONS

MERGE_KINDS = ("add", "concat", "multiply")


def fold_into_producers(output: Operation) -> Operation:
    """Fold each affine operation and its activation into an input that nothing else reads.

    Returns the new output.
    """
    consumers = find_consumers(output)
    for operation in list(consumers):
        target = _find_folding_target(operation, consumers) if operation.kind == "affine" else None
        if target is None:
            continue
        if not operation.is_activation_only:
            _scale_output(target, operation.weight, operation.bias)
        target.activation = operation.activation
        source = operation.inputs[0]
        consumers[source] = consumers[operation]
        for consumer in consumers[operation]:
            consumer.inputs = [source if item is operation else item for item in consumer.inputs]
        if operation is output:
            output = source
    return output


def fold_into_consumers(output: Operation) -> None:
    """Fold each affine operation without an activation into its consumers, if all allow that.

    The normalization of the input's channels is kept, so that training sees normalized inputs.
    """
    for operation, consumers in find_consumers(output).items():
        if operation.kind != "affine" or operation.activation != "linear":
            continue
        if operation.inputs[0].kind == "input" and operation.is_channel_affine:
            continue
        if all(_can_scale_input(consumer, operation) for consumer in consumers):
            for consumer in consumers:
                _scale_input(consumer, operation)


def _find_folding_target(
    affine: Operation, consumers: dict[Operation, list[Operation]]
) -> Operation | None:
    """Return the operation that can absorb `affine`, past max pooling if the two commute."""
    is_increasing = (
        affine.is_channel_affine
        and (affine.weight > 0).all()
        and affine.activation not in NON_MONOTONIC_ACTIVATIONS
    )
    target = affine.inputs[0]
    while is_increasing and target.kind == "max-pool" and len(consumers[target]) == 1:
        target = target.inputs[0]
    if len(consumers[target]) > 1 or target.activation != "linear" or affine.activation == "erf":
        return None
    if target.kind in MERGE_KINDS or target.keys.get("frozen"):
        return target if affine.is_activation_only else None
    if target.kind == "conv":
        return target if affine.weight.shape[1:] == (1, 1) else None
    return target if target.kind in ("dense", "affine") else None


def _scale_output(operation: Operation, scale: np.ndarray, shift: np.ndarray) -> None:
    if operation.kind == "affine":
        operation.weight = collapse_constant_axes(operation.weight * scale)
    else:
        operation.weight = operation.weight * scale.reshape(-1, *[1] * (operation.weight.ndim - 1))
    operation.bias = collapse_constant_axes(operation.bias * scale + shift)


def _can_scale_input(consumer: Operation, affine: Operation) -> bool:
    if consumer.kind != "conv":
        return consumer.kind == "dense"
    is_padded = any(consumer.keys.get("padding", ()))
    keeps_padding = not affine.bias.any() and not consumer.keys.get("padding_value")
    return affine.is_channel_affine and (keeps_padding or not is_padded)


def _scale_input(consumer: Operation, affine: Operation) -> None:
    """Make a dense layer or a convolution read the input of `affine` instead of its output."""
    weight = consumer.weight

    def align_with_weight(values: np.ndarray) -> np.ndarray:
        if consumer.kind == "dense":
            return np.broadcast_to(values, affine.shape).ravel()
        by_group = np.broadcast_to(values.ravel(), affine.shape[0]).reshape(-1, weight.shape[1])
        return by_group.repeat(len(weight) // len(by_group), axis=0)[:, :, None, None]

    shift = (weight * align_with_weight(affine.bias)).reshape(len(weight), -1).sum(axis=1)
    consumer.bias = consumer.bias + shift[:, None, None]
    consumer.weight = weight * align_with_weight(affine.weight)
    consumer.inputs = list(affine.inputs)
