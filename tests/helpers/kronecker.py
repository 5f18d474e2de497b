"""Kronecker factors in float64, from the reference network and explicit patches."""

from functools import reduce

import numpy as np
from scipy.linalg import block_diag


def get_layer_step(reference, layer_name):
    return reference.value_indices[layer_name] - 1


def compute_sum_jacobians(reference, trace):
    """Return, for each step, the Jacobian [feature, unit] of the features at the step's sums."""
    steps = reference.steps
    feature_count = steps[-1].unit_count
    value_jacobians = [0] * len(steps) + [np.eye(feature_count)]
    sum_jacobians = [None] * len(steps)
    for index in reversed(range(len(steps))):
        step = steps[index]
        x, factors, slopes = trace[index]
        sum_jacobians[index] = value_jacobians[index + 1] * slopes
        matrix = np.zeros((step.unit_count, len(x)))
        np.add.at(matrix, (step.unit, step.source), factors)
        sizes = [np.prod(reference.value_shapes[source]) for source in step.input_indices]
        parts = np.split(sum_jacobians[index] @ matrix, np.cumsum(sizes), axis=1)[:-1]
        for input_index, part in zip(step.input_indices, parts, strict=True):
            value_jacobians[input_index] = value_jacobians[input_index] + part
    return sum_jacobians


def compute_output_factor(reference, layer_name, images):
    """The Gauss-Newton matrix of the layer's channels at one position, summed over positions."""
    index = get_layer_step(reference, layer_name)
    total = 0
    for image in images:
        features, trace = reference.forward(image)
        jacobian = compute_sum_jacobians(reference, trace)[index]
        jacobian = jacobian.reshape(len(features), reference.steps[index].shape[0], -1)
        hessian = reference.compute_loss_hessian(features)
        total += np.einsum("fap,fg,gbp->ab", jacobian, hessian, jacobian, optimize=True)
    return total / len(images)


def list_patch_indices(node):
    """Return indices [position, channel and tap] into the flattened, padded input."""
    channel_count, height, width = node.input_shape
    padding = node.padding
    shape = (
        channel_count,
        padding.top + height + padding.bottom,
        padding.left + width + padding.right,
    )
    indices = np.arange(np.prod(shape)).reshape(shape)
    patches = []
    for output_y, output_x in np.ndindex(node.shape[1:]):
        rows = output_y * node.stride[0] + np.arange(node.kernel[0]) * node.dilation[0]
        columns = output_x * node.stride[1] + np.arange(node.kernel[1]) * node.dilation[1]
        patches.append(indices[:, rows[:, None], columns].ravel())
    return np.array(patches)


def compute_input_factors(reference, node, images, axis_sizes, center=0):
    """The mean of v·vᵀ over the distinct lines v along each axis of the layer's windows."""
    index = get_layer_step(reference, node.name)
    input_count = np.prod(node.input_shape)
    inputs = [reference.forward(image)[1][index][0][:input_count] for image in images]
    inputs = np.reshape(inputs, (len(images), *node.input_shape))
    padding = node.padding
    widths = [(0, 0), (0, 0), (padding.top, padding.bottom), (padding.left, padding.right)]
    padded = np.pad(inputs, widths, constant_values=node.padding_value)
    padded = (padded - center).reshape(len(images), -1)
    patches = list_patch_indices(node).reshape(-1, *axis_sizes)
    factors = []
    for axis, size in enumerate(axis_sizes, 1):
        lines = np.unique(np.moveaxis(patches, axis, -1).reshape(-1, size), axis=0)
        vectors = padded[:, lines].reshape(-1, size)
        factors.append(vectors.T @ vectors / len(vectors))
    return factors


def compute_factors(problem, layers, centers=None):
    """Return every factor of `layers` as a matrix, with zeros outside its blocks."""
    reference = problem.reference
    matrices = {}
    for name, layer in layers.items():
        node = problem.net.nodes_by_name[name]
        center = (centers or {}).get(name, 0)
        groups = np.repeat(np.arange(node.groups), node.shape[0] // node.groups)
        values = [
            compute_output_factor(reference, name, problem.images) * np.equal.outer(groups, groups),
            *compute_input_factors(reference, node, problem.images, layer.weight_shape[1:], center),
        ]
        for factor, value in zip(layer.factors, values, strict=True):
            block_indices = np.arange(factor.size) // factor.block_size
            matrices[factor.name] = value * np.equal.outer(block_indices, block_indices)
    return matrices


def to_matrices(layers, blocks_by_name):
    """Convert the engine's [block, row, column] arrays to float64 matrices."""
    return {
        name: block_diag(*blocks_by_name[name].astype(np.float64))[:size, :size]
        for layer in layers.values()
        for name, size, _ in layer.factors
    }


def multiply_kronecker(matrices, tensor):
    """Return (matrices[0] ⊗ matrices[1] ⊗ …) · tensor, in the tensor's shape."""
    first, *others = matrices
    rows = tensor.reshape(len(first), -1)
    return (first @ rows @ reduce(np.kron, others).T).reshape(tensor.shape)
