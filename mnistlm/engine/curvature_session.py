"""First and second derivatives of the mean loss with respect to the weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from math import prod

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.compiler.cost_model import is_input_sparse
from mnistlm.engine.compiler.derivative_programs import (
    DerivativeCompiler,
    ProductConfig,
    ProductPlan,
)
from mnistlm.engine.compiler.programs import Compiler, Probe
from mnistlm.engine.curvature_product import DEFAULT_CACHE_BYTES, CurvatureProduct
from mnistlm.engine.kronecker_layout import LayerFactors
from mnistlm.engine.loss_hessians import LOSS_HESSIANS, compute_cholesky_root
from mnistlm.engine.ops import ceil_divide
from mnistlm.engine.runtime.executor import LaunchConfig, Program, make_step_coefficients
from mnistlm.engine.runtime.samples import Samples
from mnistlm.engine.weight_layout import Tensors, WeightLayout
from mnistlm.spec import Net

# Samples are processed in chunks of at least one batch, so memory does not grow with their number.
CHUNK_OPERAND_COUNT = 1 << 20  # floats of the loss Hessian
CHUNK_CONNECTIONS = 1 << 34  # multiply-adds between progress reports and checks for Ctrl-C
MAX_ROOT_FLOATS = 1 << 22  # of a batch's square roots; more columns are passed in several runs
PULLBACK_BATCH_SIZE = 32  # smaller, since each sample has a matrix over the hidden units

# From a chunk of samples to the operands [sample, ...] of each run of a program on that chunk.
OperandSource = Callable[[Samples], Iterator[np.ndarray]]
# From a chunk and some passes to the coefficients [sample or 1, pass, column] of the columns of √H.
MixingSource = Callable[[Samples, range], np.ndarray]
ProductPlanner = Callable[[DerivativeCompiler, ProductConfig], ProductPlan]


class CurvatureSession:
    """Computes derivatives at fixed weights. Results are named and shaped as the weights are.

    GGN stands for the generalized Gauss-Newton matrix Jᵀ·H·J, where J is the Jacobian of the
    network's features and H the Hessian of the loss with respect to them.
    """

    batch_size = 128  # a multiple of this many samples wastes no work

    def __init__(
        self,
        net: Net,
        tensors: Tensors,
        image_size: tuple[int, int],
        severity: float = 0.0,
        threads: int = 1,
        training: bool = False,
    ) -> None:
        """`severity` scales the augmentation. `training` adds dropout and input centering."""
        self.net = net
        self.threads = threads
        self.on_progress: Callable[[int], None] = lambda sample_count: None
        self._compiler = Compiler(net, image_size, training)
        self._loss_hessian = LOSS_HESSIANS[net.loss.name](net)
        self._augment = severity > 0
        self._weights, self._vector, self._total = self._layout.allocate_rows(3)
        derivatives = DerivativeCompiler(
            self._compiler,
            self._loss_hessian,
            self._weights,
            self._vector,
            self._total,
            self._augment,
        )
        self._get_gradient_program = cache(derivatives.compile_gradient)
        self._get_hessian_diagonal_program = cache(derivatives.compile_hessian_diagonal)
        self._get_ggn_diagonal_program = cache(derivatives.compile_ggn_diagonal)
        self._get_kronecker_program = cache(derivatives.compile_kronecker_moments)
        self._get_input_gradient_program = cache(derivatives.compile_input_gradient)
        self._derivatives = derivatives
        self.load_weights(tensors, {}, severity)

    def load_weights(self, tensors: Tensors, centers: Tensors, severity: float) -> None:
        """Replace the weights. `severity` can be positive only if it was at construction."""
        self._layout.pack(tensors, self._weights)
        self._layout.pack_centers(centers, self._weights)
        self._severity = severity

    def compute_gradient(self, samples: Samples) -> Tensors:
        """Return the gradient of the mean loss, without label smoothing or penalties."""
        program = self._get_gradient_program(min(len(samples), self.batch_size))
        return self._compute_mean(program, samples, lambda chunk: iter([np.zeros(0)]))

    def compute_input_gradient(self, samples: Samples) -> np.ndarray:
        """Return each sample's loss gradient at the input, [sample, channel, row, column]."""
        program = self._get_input_gradient_program(min(len(samples), self.batch_size))
        rows = program.run(samples, make_step_coefficients(self._severity), self.threads)
        return rows[:, abi.RESULT_SCORES :].reshape(-1, self.net.channels, *self.net.input_size)

    def estimate_hessian_diagonal(self, samples: Samples) -> Tensors:
        """Return LeCun's approximation of the Hessian diagonal, which takes one backward pass."""
        return self._estimate_hessian_diagonal(samples, reports_progress=True)

    def compute_ggn_diagonal(self, samples: Samples, max_passes: int | None = None) -> Tensors:
        """Return the diagonal of the GGN.

        It takes a backward pass for each class, or for each input of a linear dense output layer
        if those are far fewer. If there are more classes than `max_passes`, that many random
        combinations of them give an unbiased estimate instead.
        """
        column_count = self._loss_hessian.root_column_count
        if max_passes is not None and column_count > max_passes:
            sample_signs = partial(self._sample_signs, max_passes)
            return self._compute_mixed_ggn_diagonal(samples, max_passes, sample_signs)
        if self._has_narrow_linear_output:
            return self._compute_ggn_diagonal_by_pullback(samples)
        return self._compute_mixed_ggn_diagonal(samples, column_count, self._select_columns)

    def compute_kronecker_factors(
        self, samples: Samples, layers: dict[str, LayerFactors], max_passes: int
    ) -> Tensors:
        """Return each factor of `layers` as float32 [block, row, column], by its name.

        An input factor is the mean of v·vᵀ, where v is the layer's input along that axis of a
        window. The output factor is the GGN of the layer's output channels at one position, summed
        over the positions. It is estimated if it needs more than `max_passes` backward passes.
        """
        column_count = self._loss_hessian.root_column_count
        pass_count = min(column_count, max_passes, self._max_passes_per_run)
        get_mixing: MixingSource = self._select_columns
        if pass_count < column_count:
            get_mixing = partial(self._sample_signs, pass_count)

        def compute_operands(chunk: Samples) -> Iterator[np.ndarray]:
            mixing = get_mixing(chunk, range(pass_count))
            yield self._loss_hessian.mix_root_columns(self._compute_features(chunk), mixing)

        program, totals, input_vector_counts = self._get_kronecker_program(
            self.batch_size, tuple(layers.items()), pass_count
        )
        totals.buffer[:] = 0
        labels = np.zeros(len(samples.images), np.int32)  # they only tell samples from padding
        self._accumulate(program, replace(samples, labels=labels), compute_operands, pass_count)
        factors = {
            name: total / np.float32(len(samples) * input_vector_counts.get(name, 1))
            for name, total in totals.unpack().items()
        }
        for name, layer in layers.items():  # outputs of different groups share no input
            group_count = self.net.nodes_by_name[name].groups
            factors[layer.output.name] *= layer.output.get_group_mask(group_count)
        return factors

    def create_ggn_product(
        self, samples: Samples, masks: Tensors, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> CurvatureProduct:
        """Return the GGN over the entries that `masks` selects, in its order of tensors.

        The result is valid until `load_weights`. `masks` must select no absent connection.
        """
        return self._create_product(
            DerivativeCompiler.plan_ggn_product, samples, masks, cache_bytes
        )

    def create_hessian_product(
        self, samples: Samples, masks: Tensors, cache_bytes: int = DEFAULT_CACHE_BYTES
    ) -> CurvatureProduct:
        """Like `create_ggn_product`, for the Hessian. The samples need labels."""
        return self._create_product(
            DerivativeCompiler.plan_hessian_product, samples, masks, cache_bytes
        )

    def compute_uncentered_inputs(self, samples: Samples) -> Tensors:
        """Return the input [sample, channel, row, column] of each centered layer."""
        return self._uncentered_input_probe.run(samples, self._severity, self.threads)

    @property
    def _layout(self) -> WeightLayout:
        return self._compiler.layout

    @cached_property
    def _uncentered_input_probe(self) -> Probe:
        return self._compiler.compile_uncentered_input_probe(self._weights, self._augment)

    @cached_property
    def _feature_probe(self) -> Probe:
        return self._compiler.compile_feature_probe(self._weights, self._augment)

    def _compute_features(self, samples: Samples) -> np.ndarray:
        """Return the input of the loss as float64 [sample, feature]."""
        features = self._feature_probe.run(samples, self._severity, self.threads)["features"]
        return features.reshape(len(samples), -1).astype(np.float64)

    def _estimate_hessian_diagonal(self, samples: Samples, reports_progress: bool) -> Tensors:
        def compute_operands(chunk: Samples) -> Iterator[np.ndarray]:
            yield self._loss_hessian.compute_diagonal(self._compute_features(chunk))

        with np.errstate(over="ignore"):  # the trainer detects divergence from the result
            np.square(self._weights, out=self._vector)
        program = self._get_hessian_diagonal_program(self.batch_size)
        return self._compute_mean(
            program, samples, compute_operands, reports_progress=reports_progress
        )

    def _select_columns(self, chunk: Samples, passes: range) -> np.ndarray:
        """Each pass takes one column of √H."""
        return np.eye(len(passes), self._loss_hessian.root_column_count, k=passes.start)[None]

    def _sample_signs(self, pass_count: int, chunk: Samples, passes: range) -> np.ndarray:
        """Hutchinson's estimator: each pass combines the columns of √H with random signs."""
        bit_generator = np.random.PCG64(chunk.compute_rng_keys().view(np.uint64))
        random = np.random.Generator(bit_generator.jumped(passes.start))
        shape = len(chunk), len(passes), self._loss_hessian.root_column_count
        return random.choice([-1.0, 1.0], shape) / np.sqrt(pass_count)

    @property
    def _max_passes_per_run(self) -> int:
        return max(MAX_ROOT_FLOATS // (self.batch_size * self._loss_hessian.feature_count), 1)

    def _compute_mixed_ggn_diagonal(
        self, samples: Samples, pass_count: int, get_mixing: MixingSource
    ) -> Tensors:
        """Backpropagate `pass_count` combinations of the columns of √H, a few in each run."""
        run_count = ceil_divide(pass_count, self._max_passes_per_run)
        passes_per_run = ceil_divide(pass_count, run_count)

        def compute_operands(chunk: Samples) -> Iterator[np.ndarray]:
            features = self._compute_features(chunk)
            for start in range(0, pass_count, passes_per_run):
                passes = range(start, min(start + passes_per_run, pass_count))
                yield self._loss_hessian.mix_root_columns(features, get_mixing(chunk, passes))

        output_name = self.net.nodes[-1].name
        program = self._get_ggn_diagonal_program(self.batch_size, output_name, passes_per_run)
        return self._compute_mean(program, samples, compute_operands, pass_count)

    @property
    def _has_narrow_linear_output(self) -> bool:
        """Whether the output layer is linear and dense, with at most half as many inputs."""
        output = self.net.nodes[-1]
        is_linear = output.layer_type == "dense" and self.net.get_activation(output) == "linear"
        is_narrow = 2 * prod(output.input_shape) <= prod(output.shape)
        return is_linear and is_narrow and not self._compiler.training

    def _compute_ggn_diagonal_by_pullback(self, samples: Samples) -> Tensors:
        """Compute the exact diagonal in time that is linear in the number of classes.

        For the output layer, with weight matrix W, LeCun's approximation is exact. The other
        layers see H only through Wᵀ·H·W, whose root has one column for each input of that layer.
        """
        output = self.net.nodes[-1]
        has_hidden_weights = len(self._layout.regions) > 1
        estimate = self._estimate_hessian_diagonal(samples, reports_progress=not has_hidden_weights)
        if not has_hidden_weights:
            return estimate
        weight = self._layout.unpack(self._weights)[f"{output.name}.weight"].astype(np.float64)
        input_count = weight.shape[1]

        def compute_operands(chunk: Samples) -> Iterator[np.ndarray]:
            roots = np.empty((len(chunk), input_count, input_count), np.float32)
            for root, features in zip(roots, self._compute_features(chunk), strict=True):
                root[:] = compute_cholesky_root(
                    self._loss_hessian.compute_pullback(features, weight)
                )
            yield roots

        program = self._get_ggn_diagonal_program(PULLBACK_BATCH_SIZE, output.inputs[0], input_count)
        diagonal = self._compute_mean(program, samples, compute_operands, input_count)
        return diagonal | {name: estimate[name] for name in output.tensor_shapes}

    def _create_product(
        self, plan_product: ProductPlanner, samples: Samples, masks: Tensors, cache_bytes: int
    ) -> CurvatureProduct:
        direction, total = self._layout.allocate_rows(2)
        layer_names = [node.name for node in self.net.nodes if masks.keys() & node.tensor_shapes]
        derivatives = replace(self._derivatives, vector=direction, total=total)
        first_images = samples.images[samples.indices[: self.batch_size]]
        config = ProductConfig(
            len(first_images), layer_names, is_input_sparse(self.net, first_images)
        )
        plan = plan_product(derivatives, config)
        indices = self._layout.unpack(np.arange(self._layout.size))

        def compute_operand_rows(chunk: Samples) -> np.ndarray:
            operands = self._loss_hessian.compute_product_operands(self._compute_features(chunk))
            return _make_result_rows(operands, len(chunk), plan.launch.result_size)

        return CurvatureProduct(
            plan,
            np.concatenate([indices[name][mask] for name, mask in masks.items()]),
            samples,
            make_step_coefficients(self._severity),
            self.threads,
            cache_bytes,
            self._get_chunk_size(plan.launch, pass_count=1),
            compute_operand_rows,
        )

    def _compute_mean(
        self,
        program: Program,
        samples: Samples,
        get_operands: OperandSource,
        pass_count: int = 1,
        reports_progress: bool = True,
    ) -> Tensors:
        """Return the mean over the samples of what `program` adds to `_total`."""
        self._total[:] = 0
        self._accumulate(program, samples, get_operands, pass_count, reports_progress)
        self._total /= np.float32(len(samples))
        return self._layout.unpack(self._total)

    def _accumulate(
        self,
        program: Program,
        samples: Samples,
        get_operands: OperandSource,
        pass_count: int,
        reports_progress: bool = True,
    ) -> None:
        """Run `program`, which makes `pass_count` backward passes in all, on every sample."""
        coefficients = make_step_coefficients(self._severity)
        for chunk in samples.split_into_chunks(self._get_chunk_size(program.config, pass_count)):
            with np.errstate(over="ignore", invalid="ignore"):  # diverged weights give NaN
                for operands in get_operands(chunk):
                    rows = _make_result_rows(operands, len(chunk), program.result_size)
                    program.run(chunk, coefficients, self.threads, rows)
            if reports_progress:
                self.on_progress(len(chunk))

    def _get_chunk_size(self, launch: LaunchConfig, pass_count: int) -> int:
        """Return whole batches, since a partial batch costs as much as a full one."""
        max_size = min(
            CHUNK_OPERAND_COUNT // launch.result_size,
            CHUNK_CONNECTIONS // (pass_count * self.net.connection_count),
        )
        return max(max_size // launch.batch_size, 1) * launch.batch_size


def _make_result_rows(operands: np.ndarray, sample_count: int, result_size: int) -> np.ndarray:
    """Return the result rows that pass `operands` [sample, ...] to a program."""
    rows = np.zeros((sample_count, result_size), np.float32)
    flat = operands.reshape(sample_count, operands.size // sample_count)
    rows[:, abi.RESULT_SCORES :][:, : flat.shape[1]] = flat
    return rows
