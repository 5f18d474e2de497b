"""Recognizes an activation that is written as several elementwise operations, such as GELU.

Operations that all depend on one tensor are a scalar function of it. That function is evaluated on
a grid and compared with each activation, so the order and grouping of its factors do not matter.
"""

import numpy as np
from scipy.special import erf

from mnistlm.interop.onnx_import.operations import Operation, create_activation, create_affine
from mnistlm.models.quantized.quant_params import ACTIVATIONS

MAX_EXPRESSION_SIZE = 16  # operations
RELATIVE_TOLERANCE = 1e-5  # the graph's constants are rounded to float32
ABSOLUTE_TOLERANCE = 1e-6
_MAGNITUDES = np.union1d(np.geomspace(1e-3, 1e6, 46), np.linspace(0.25, 8, 32))
GRID = np.concatenate([-_MAGNITUDES, [0], _MAGNITUDES])


def compute_activation(name: str, x: np.ndarray) -> np.ndarray:
    """Apply one of the spec's activations, or "erf"."""
    if name == "erf":
        return erf(x)
    activation = ACTIVATIONS[name]
    return (
        activation.function(x) if activation.function else x.clip(activation.low, activation.high)
    )


ACTIVATION_NAMES = list(ACTIVATIONS)
ACTIVATION_CURVES = np.array([compute_activation(name, GRID) for name in ACTIVATION_NAMES])
TOLERANCES = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * np.abs(ACTIVATION_CURVES)


def simplify_elementwise(operation: Operation) -> Operation:
    """Return one activation of an earlier operation if that equals `operation`, or else itself.

    A sum or a product may also equal a multiple of an activation.
    """
    expression = _collect_expression(operation)
    arguments = {source for member in expression for source in member.inputs}
    for argument in sorted(arguments, key=lambda source: source.order):
        curve = _evaluate_expression(expression, argument)
        if curve is None:
            continue
        name = _find_activation(curve)
        if name:
            return argument if name == "linear" else create_activation(argument, name)
        if operation.kind != "affine" and curve[-1]:
            scales = curve[-1] / ACTIVATION_CURVES[:, -1:]
            name = _find_activation(curve / scales)
            if name:
                scale = scales[ACTIVATION_NAMES.index(name)]
                return create_affine(create_activation(argument, name), scale, 0)
    return operation


def _find_activation(curves: np.ndarray) -> str | None:
    """Return the activation that equals a curve [grid], or its own row of [activation, grid]."""
    is_match = (np.abs(curves - ACTIVATION_CURVES) <= TOLERANCES).all(axis=1)
    return ACTIVATION_NAMES[is_match.argmax()] if is_match.any() else None


def _collect_expression(output: Operation) -> list[Operation]:
    """Return the scalar functions that lead to `output`, in topological order."""
    members: list[Operation] = []
    queue = [output]
    while queue and len(members) < MAX_EXPRESSION_SIZE:
        operation = queue.pop(0)
        is_scalar_function = operation.is_scalar_affine or operation.kind in ("add", "multiply")
        if is_scalar_function and operation not in members:
            members.append(operation)
            queue += operation.inputs
    return sorted(members, key=lambda member: member.order)


def _evaluate_expression(expression: list[Operation], argument: Operation) -> np.ndarray | None:
    """Return the last operation's values for `argument` = GRID; None if it has other arguments."""
    curves = {argument: GRID}
    for operation in expression:
        if operation is argument or not all(source in curves for source in operation.inputs):
            continue
        operands = [curves[source] for source in operation.inputs]
        if operation.kind == "add":
            values = np.sum(operands, axis=0)
        elif operation.kind == "multiply":
            values = np.prod(operands, axis=0)
        else:
            values = operation.weight.item() * operands[0] + operation.bias.item()
        curves[operation] = compute_activation(operation.activation, values)
    return curves.get(expression[-1])
