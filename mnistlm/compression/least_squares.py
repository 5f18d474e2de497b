"""The least-squares problem of reproducing a layer's pre-activations with new weights.

With x a window of the layer's input and y a unit's pre-activation in the original network, new
weights w and bias b minimize E[(w·x + b − y)²]. The Hessian of that error is the covariance of x,
which all units share. It is approximated as block-diagonal. A unit is a row of the weight matrix
[unit, input]: an output channel of a convolution, or an output of a dense layer. In a
grouped convolution, each group has its own inputs and Hessian. A layer with no bias has b = 0, and
its Hessian is the uncentered second moments of x.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from mnistlm.compression.calibration import CHUNK_FLOATS, CalibrationData
from mnistlm.models import Model
from mnistlm.models.operations import extract_windows
from mnistlm.spec import Node
from mnistlm.utils.progress import ProgressLogger

MAX_BLOCK_SIZE = 800  # inputs that are fitted jointly; the cost per weight grows as its square
WINDOWS_PER_INPUT = 24  # windows that estimate a block's covariance, per input of the block
MIN_WINDOW_COUNT = 8192
MAX_WINDOWS_PER_SAMPLE = 16  # the windows of one image are strongly correlated
RIDGE_FRACTION = 1e-3  # of the mean variance; pulls poorly determined weights to the original
MAX_BATCH_HESSIAN_FLOATS = CHUNK_FLOATS // 4  # a solver keeps several arrays of this size


@dataclass(frozen=True)
class UnitBatch:
    """The problems of several units in one block, each restricted to the unit's unmasked weights.

    A slot indexes a unit's own weights. Units with fewer weights are padded with slots that are
    uncorrelated with all others.
    """

    index: tuple[np.ndarray, np.ndarray]  # selects [unit, slot] from the matrix [unit, input]
    is_valid: np.ndarray  # bool [unit, slot]: not padding
    hessians: np.ndarray  # [unit, slot, slot], or [1, slot, slot] if all units share one

    def gather(self, matrix: np.ndarray) -> np.ndarray:
        """Return [unit, slot] from a matrix [unit, input], with zeros in the padding."""
        return matrix[self.index] * self.is_valid


@dataclass(frozen=True)
class HessianBlock:
    """The statistics of a contiguous range of inputs, for the units of one convolution group."""

    units: slice
    columns: slice
    mean: np.ndarray  # [input]; zeros if the layer has no bias
    hessian: np.ndarray  # [input, input]: the second moments about `mean`, plus the ridge

    def group_units(self, mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Group the units with similar weight counts under the bool `mask` [unit, input].

        Yields (unit indices [unit], their columns in this block [unit, slot]). A unit's unmasked
        columns come first, in order of decreasing variance.
        """
        mask = mask[self.units, self.columns]
        weight_counts = mask.sum(axis=1)
        columns_by_variance = np.argsort(-self.hessian.diagonal(), kind="stable")
        pending_units = np.argsort(-weight_counts, kind="stable")[: np.count_nonzero(weight_counts)]
        while len(pending_units):
            slot_count = weight_counts[pending_units[0]]
            batch_size = max(MAX_BATCH_HESSIAN_FLOATS // slot_count**2, 1)
            units, pending_units = np.split(pending_units, [batch_size])
            is_masked = ~mask[units][:, columns_by_variance]
            unmasked_first = np.argsort(is_masked, axis=1, kind="stable")
            yield units + self.units.start, columns_by_variance[unmasked_first[:, :slot_count]]

    def build_batch(self, mask: np.ndarray, units: np.ndarray, columns: np.ndarray) -> UnitBatch:
        """Gather the Hessians for one result of `group_units`."""
        index = units[:, None], columns + self.columns.start
        is_valid = mask[index]
        shares_hessian = is_valid.all() and (columns == columns[0]).all()
        rows = slice(1) if shares_hessian else slice(None)
        hessians = self.hessian[columns[rows, :, None], columns[rows, None]]
        is_valid_pair = is_valid[rows, :, None] & is_valid[rows, None]
        is_diagonal = np.eye(is_valid.shape[1], dtype=bool)
        return UnitBatch(index, is_valid, hessians * (is_valid_pair | is_diagonal))


@dataclass(frozen=True)
class LayerRegression:
    """The normal equations of one convolution or dense layer, in float64."""

    blocks: list[HessianBlock]
    rhs: np.ndarray  # [unit, input]: the optimal weights w solve hessian · w = rhs
    # Shaped as the bias, or zeros [unit]: the mean pre-activation in the original network.
    target_means: np.ndarray
    threads: int

    @property
    def input_mean_squares(self) -> np.ndarray:
        """E[x²] as [unit, input], including the ridge."""
        mean_squares = np.empty(self.rhs.shape)
        for block in self.blocks:
            mean_squares[block.units, block.columns] = block.hessian.diagonal() + block.mean**2
        return mean_squares

    def map_batches(
        self,
        function: Callable[[UnitBatch], np.ndarray],
        mask: np.ndarray,
        value_shape: tuple[int, ...] = (),
    ) -> np.ndarray:
        """Apply `function` in parallel to batches that cover the bool `mask` [unit, input].

        `function` returns [unit, slot, *value_shape]. The result is [unit, input, *value_shape],
        with zeros where `mask` is False.
        """
        results = np.zeros((*mask.shape, *value_shape))

        def process_group(group: tuple[HessianBlock, np.ndarray, np.ndarray]) -> int:
            block, units, columns = group
            batch = block.build_batch(mask, units, columns)
            results[batch.index] = (function(batch).T * batch.is_valid.T).T
            return int(batch.is_valid.sum())

        groups = [(block, *group) for block in self.blocks for group in block.group_units(mask)]
        progress = ProgressLogger("Refitting a layer's weights", int(mask.sum()))
        # With LAPACK's own threads, the last bits would depend on the thread count.
        with threadpool_limits(1), ThreadPoolExecutor(self.threads) as executor:
            for weight_count in executor.map(process_group, groups):
                progress.advance(weight_count)
        return results

    def fit_weights(self, mask: np.ndarray) -> np.ndarray:
        """Return the least-squares weights [unit, input] that are zero where `mask` is False."""

        def solve_normal_equations(batch: UnitBatch) -> np.ndarray:
            rhs = batch.gather(self.rhs)
            if len(batch.hessians) == 1:
                return np.linalg.solve(batch.hessians[0], rhs.T).T
            return np.linalg.solve(batch.hessians, rhs[..., None])[..., 0]

        return self.map_batches(solve_normal_equations, mask)

    def apply_weights(self, model: Model, node: Node, weights: np.ndarray) -> Model:
        """Return `model` with `weights` in `node`, and biases that preserve `target_means`."""
        name = f"{node.name}.weight"
        tensors = {name: weights.reshape(node.tensor_shapes[name]).astype(np.float32)}
        if node.has_bias:
            output_means = np.zeros(len(weights))
            for block in self.blocks:
                output_means[block.units] += weights[block.units, block.columns] @ block.mean
            bias = (self.target_means.T - output_means).T
            tensors[f"{node.name}.bias"] = bias.astype(np.float32, order="C")
        return replace(model, tensors=model.tensors | tensors)


def get_weight_matrix(model: Model, node: Node) -> np.ndarray:
    """Return the weights of a convolution or dense layer as [unit, input]."""
    return model.tensors[f"{node.name}.weight"].reshape(node.shape[0], -1)


def build_layer_regression(
    original: Model, modified: Model, node: Node, calibration: CalibrationData
) -> LayerRegression:
    """Regress the pre-activations of `node` in `original` on its inputs in `modified`."""
    weights = get_weight_matrix(original, node)
    unit_count, input_count = weights.shape
    block_count = ceil(input_count / MAX_BLOCK_SIZE)
    edges = np.linspace(0, input_count, block_count + 1).astype(int).tolist()
    unit_edges = range(0, unit_count + 1, unit_count // node.groups)
    groups = [
        [_MomentAccumulator(slice(*units), slice(*columns)) for columns in pairwise(edges)]
        for units in pairwise(unit_edges)
    ]
    window_count = max(WINDOWS_PER_INPUT * edges[1], MIN_WINDOW_COUNT)
    with threadpool_limits(1):
        chunks = _sample_windows(original, modified, node, window_count, calibration)
        for original_inputs, modified_inputs in chunks:
            for group_index, accumulators in enumerate(groups):
                for accumulator in accumulators:
                    units, columns = accumulator.units, accumulator.columns
                    targets = weights[units, columns] @ original_inputs[group_index, columns]
                    accumulator.update(modified_inputs[group_index, columns], targets)

    blocks = []
    rhs = np.empty(weights.shape)
    target_means = np.zeros(unit_count)
    for accumulators in groups:
        moments = [accumulator.compute_moments(node.has_bias) for accumulator in accumulators]
        mean_variance = np.concatenate([block.inputs.diagonal() for block in moments]).mean()
        ridge = RIDGE_FRACTION * mean_variance if mean_variance > 0 else 1.0
        for accumulator, block in zip(accumulators, moments, strict=True):
            units, columns = accumulator.units, accumulator.columns
            hessian = block.inputs + ridge * np.eye(len(block.inputs))
            blocks.append(HessianBlock(units, columns, block.input_mean, hessian))
            rhs[units, columns] = block.cross + ridge * weights[units, columns]
            target_means[units] += block.target_mean
    if node.has_bias:
        target_means = (target_means + original.tensors[f"{node.name}.bias"].T).T
    return LayerRegression(blocks, rhs, target_means, calibration.threads)


class _Moments(NamedTuple):
    """Second moments about the given means."""

    input_mean: np.ndarray  # [input]
    target_mean: np.ndarray  # [unit]
    inputs: np.ndarray  # [input, input]
    cross: np.ndarray  # [unit, input]: of the targets with the inputs


class _MomentAccumulator:
    """Running moments of one block's inputs, and of its contribution to each unit (the target).

    The inputs are shifted by the first chunk's mean, so that float32 products lose little.
    """

    def __init__(self, units: slice, columns: slice) -> None:
        self.units = units
        self.columns = columns
        self._window_count = 0
        self._shift = np.zeros((1, 1), np.float32)
        self._input_sum = np.zeros(1)
        self._target_sum = np.zeros(1)
        self._input_product_sum = np.zeros(1)
        self._cross_product_sum = np.zeros(1)

    def update(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        """Add float32 `inputs` [input, window] and `targets` [unit, window]."""
        if not self._window_count:
            self._shift = inputs.mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
        shifted = inputs - self._shift
        self._window_count += shifted.shape[1]
        self._input_product_sum = self._input_product_sum + shifted @ shifted.T
        self._cross_product_sum = self._cross_product_sum + targets @ shifted.T
        self._input_sum = self._input_sum + shifted.sum(axis=1, dtype=np.float64)
        self._target_sum = self._target_sum + targets.sum(axis=1, dtype=np.float64)

    def compute_moments(self, centered: bool) -> _Moments:
        """Return covariances if `centered`, and otherwise moments about zero."""
        shifted_mean = self._input_sum / self._window_count
        input_mean = self._shift[:, 0] + shifted_mean
        target_mean = self._target_sum / self._window_count
        inputs = self._input_product_sum / self._window_count - np.outer(shifted_mean, shifted_mean)
        cross = self._cross_product_sum / self._window_count - np.outer(target_mean, shifted_mean)
        if centered:
            return _Moments(input_mean, target_mean, inputs, cross)
        return _Moments(
            input_mean=np.zeros_like(input_mean),
            target_mean=np.zeros_like(target_mean),
            inputs=inputs + np.outer(input_mean, input_mean),
            cross=cross + np.outer(target_mean, input_mean),
        )


def _sample_windows(
    original: Model, modified: Model, node: Node, window_count: int, calibration: CalibrationData
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the same random windows [group, input, window] of the node's input in each model."""
    input_count = get_weight_matrix(original, node).shape[1]
    position_count = prod(node.shape[1:])
    windows_per_sample = min(position_count, MAX_WINDOWS_PER_SAMPLE)
    sample_count = window_count // windows_per_sample
    models = [original] if modified is original else [original, modified]
    rng = np.random.default_rng(calibration.seed)
    for chunk in calibration.iterate_activations(models, node.inputs, sample_count):
        inputs = [activations[node.inputs[0]] for activations in chunk]
        views = [extract_windows(node, values, node.padding_value) for values in inputs]
        if windows_per_sample < position_count:
            sample_indices = np.arange(views[0].shape[-1]).repeat(windows_per_sample)
            positions = rng.integers(position_count, size=len(sample_indices))
            rows, columns = np.divmod(positions, node.shape[2])
            views = [view[..., rows, columns, sample_indices] for view in views]
        matrices = [view.reshape(node.groups, input_count, -1) for view in views]
        yield matrices[0], matrices[-1]
