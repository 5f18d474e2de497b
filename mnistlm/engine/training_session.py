"""A network whose weights are being trained."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import sqrt
from typing import Self

import numpy as np
from msgspec import Struct

from mnistlm.engine import abi
from mnistlm.engine.compiler.cost_model import BATCH_NORM_BLOCK_SIZE, needs_padded_blocks
from mnistlm.engine.compiler.gradient_sinks import OptimizerConfig
from mnistlm.engine.compiler.normalized_step import NormalizedStep, create_optimizer_step
from mnistlm.engine.compiler.programs import Compiler, Probe
from mnistlm.engine.inference_session import ForwardResult
from mnistlm.engine.ops import round_up
from mnistlm.engine.reparameterization import apply_gains, fold_moments, recenter_biases
from mnistlm.engine.runtime.executor import Program, make_step_coefficients
from mnistlm.engine.runtime.samples import Samples
from mnistlm.engine.weight_layout import Tensors
from mnistlm.spec import Net

UNLIMITED_STEP = 1e30

# A folded network is a mismatch if its extra errors exceed the sum of these two allowances.
FOLD_ERROR_RATE_TOLERANCE = 0.02  # a fraction of the samples
FOLD_NOISE_TOLERANCE = 3.0  # standard deviations of the difference of two error counts


@dataclass(frozen=True)
class StepParameters:
    """The hyperparameters of consecutive optimizer steps. Each array is [step]."""

    learning_rate: np.ndarray
    severity: np.ndarray  # of the augmentation
    weight_decay: np.ndarray  # the fraction of each weight that the step removes
    max_step: np.ndarray | None  # the largest change of a weight; None for no limit
    previous_step_count: int  # steps taken before the first of these

    def take_first(self, count: int) -> Self:
        return replace(
            self,
            learning_rate=self.learning_rate[:count],
            severity=self.severity[:count],
            weight_decay=self.weight_decay[:count],
            max_step=None if self.max_step is None else self.max_step[:count],
        )


@dataclass
class SessionState:
    """All that training changes. A missing tensor is zero, except a gain, which is one.

    The field names are part of the tensor names in a checkpoint.
    """

    weights: Tensors  # including the shifts and gains of batch normalization
    centres: Tensors = field(default_factory=dict)  # by layer
    velocity: Tensors = field(default_factory=dict)
    squares: Tensors = field(default_factory=dict)  # Adam's second moment


class FoldComparison(Struct, frozen=True):
    """The errors of a network on the same samples, with batch statistics and after folding."""

    sample_count: int
    training_error_count: int
    folded_error_count: int

    @property
    def is_mismatch(self) -> bool:
        """Whether the folded network is clearly worse than the one that was trained."""
        extra_errors = self.folded_error_count - self.training_error_count
        noise = FOLD_NOISE_TOLERANCE * sqrt(self.folded_error_count + self.training_error_count)
        return extra_errors > FOLD_ERROR_RATE_TOLERANCE * self.sample_count + noise


class TrainingSession:
    """Holds the weights and the optimizer state in the engine's layout, and updates them."""

    FOLD_SAMPLE_COUNT = 1024  # the most that `fold_batch_norm` takes statistics from

    def __init__(
        self,
        net: Net,
        image_size: tuple[int, int],
        batch_size: int,
        optimizer: OptimizerConfig,
        threads: int,
        logit_offsets: np.ndarray | None = None,
    ) -> None:
        """`logit_offsets` [class] is added to the outputs in `train_batches` only."""
        self.net = net
        self.image_size = image_size
        self._batch_size = batch_size
        self._optimizer = optimizer
        self.threads = threads
        self._logit_offsets = logit_offsets
        self._pad_blocks = needs_padded_blocks(net, batch_size)
        self._compiler = Compiler(net, image_size, training=True)
        self._layout = self._compiler.layout
        self._step = create_optimizer_step(net, self._layout, optimizer)
        self._state = self._step.state
        self._weights = self._state[abi.STATE_WEIGHTS]
        # These are keyed by whether the program augments its input.
        self._step_programs: dict[bool, Program] = {}
        self._forward_programs: dict[bool, Program] = {}

    def get_weights(self) -> Tensors:
        """Return a copy of the weights, as training parameterizes them."""
        return self._layout.unpack(self._weights)

    def get_centers(self) -> Tensors:
        """Return a copy of the input centers, by layer."""
        return self._layout.unpack_centers(self._weights)

    def get_state(self) -> SessionState:
        """Return a copy of the weights, the centers and the optimizer state."""
        velocity = self._layout.unpack(self._state[abi.STATE_VELOCITY])
        state = SessionState(self.get_weights(), self.get_centers(), velocity)
        if self._optimizer.adam:
            state.squares = self._layout.unpack(self._state[abi.STATE_SECOND_MOMENT])
        return state

    def load_state(self, state: SessionState) -> None:
        """Replace the whole state. This clears the step sizes, so call `set_step_sizes` next."""
        self._state[:] = 0
        default_gains = {
            f"{layer}.gain": np.ones(self.net.nodes_by_name[layer].shape[0])
            for layer in self.net.batch_norm_gain_layers
        }
        self._layout.pack(default_gains | state.weights, self._weights)
        self._layout.pack_centers(state.centres, self._weights)
        self._layout.pack(state.velocity, self._state[abi.STATE_VELOCITY])
        if self._optimizer.adam:
            self._layout.pack(state.squares, self._state[abi.STATE_SECOND_MOMENT])

    def set_step_sizes(self, step_sizes: Tensors) -> None:
        """Set each weight's multiplier of the learning rate. It is zero until it is set."""
        self._layout.pack(step_sizes, self._state[abi.STATE_STEP_SIZES])

    def set_preconditioners(self, factors: Tensors) -> None:
        """Set the matrices of a normalized step, as `KroneckerEstimator` returns them."""
        assert isinstance(self._step, NormalizedStep)
        self._step.factor_layout.pack(factors)

    @np.errstate(all="ignore")  # the trainer detects divergence from the next loss
    def set_centers(self, centers: Tensors) -> None:
        """Replace the input centers, and adjust the biases so that the function is unchanged."""
        recentered = recenter_biases(self.get_weights(), self.get_centers(), centers)
        biases = {f"{layer}.bias": recentered[f"{layer}.bias"] for layer in centers}
        self._layout.pack(biases, self._weights)
        self._layout.pack_centers(centers, self._weights)

    def compile_training_step(self, augment: bool) -> Program:
        """Return the program for a step. Raise InputError if it needs too much memory."""
        if augment not in self._step_programs:
            self._step_programs.clear()  # frees the other program's memory first
            self._step_programs[augment] = self._compiler.compile_training_step(
                self._weights,
                self._step,
                self._batch_size,
                augment,
                self._logit_offsets,
                self._pad_blocks,
            )
        return self._step_programs[augment]

    def train_batches(self, samples: Samples, steps: StepParameters) -> ForwardResult:
        """Take one step for each batch. Return each sample's result from before its step."""
        coefficients = self._make_coefficients(steps)
        program = self.compile_training_step(bool(coefficients[:1, abi.COEF_SEVERITY].any()))
        return self._run(program, samples, coefficients)

    def _make_coefficients(self, steps: StepParameters) -> np.ndarray:
        """Return [step, coefficient]; see `abi.COEF_*`."""
        momentum = self._optimizer.momentum
        rows = make_step_coefficients(step_count=len(steps.learning_rate))
        rows[:, abi.COEF_SEVERITY] = steps.severity
        rows[:, abi.COEF_LEARNING_RATE] = steps.learning_rate
        rows[:, abi.COEF_MOMENTUM] = rows[:, abi.COEF_BIAS_MOMENTUM] = momentum
        relative_decay = self._optimizer.relative_decay * steps.learning_rate
        rows[:, abi.COEF_DECAY_FACTOR] = 1 - steps.weight_decay - relative_decay
        rows[:, abi.COEF_BIAS_DECAY_FACTOR] = 1
        max_step = UNLIMITED_STEP if steps.max_step is None else steps.max_step
        rows[:, abi.COEF_MAX_STEP] = rows[:, abi.COEF_BIAS_MAX_STEP] = max_step
        # Scaling the loss gradient by the learning rate saves a multiplication for each weight.
        gradient_scale = 1 if self._optimizer.adam else steps.learning_rate
        rows[:, abi.COEF_GRADIENT_SCALE] = gradient_scale / self._batch_size
        step_numbers = steps.previous_step_count + 1 + np.arange(len(rows))
        bias_correction = np.sqrt(1 - abi.ADAM_BETA2**step_numbers) / (1 - momentum**step_numbers)
        rows[:, abi.COEF_ADAM_RATE] = steps.learning_rate * bias_correction
        return rows

    def evaluate_in_training_mode(self, samples: Samples, severity: float) -> ForwardResult:
        """Run a forward pass with augmentation, dropout and batch statistics. Update nothing."""
        augment = severity > 0
        if augment not in self._forward_programs:
            self._forward_programs[augment] = self._compiler.compile_training_forward(
                self._weights, augment, self._pad_blocks
            )
        return self._run(self._forward_programs[augment], samples, make_step_coefficients(severity))

    def evaluate(self, samples: Samples) -> ForwardResult:
        """Run a forward pass as the saved model would. Call `fold_batch_norm` first."""
        self._refresh_evaluation_weights()
        return self._run(self._evaluation_program, samples, make_step_coefficients())

    @np.errstate(all="ignore")  # the trainer detects divergence from the next loss
    def fold_batch_norm(self, samples: Samples, severity: float) -> None:
        """Fold the batch statistics of `samples` into the weights; see `reparameterization`."""
        if not self.net.batch_norm_layers:
            return
        moments = self._moment_probe.run(self._fill_blocks(samples), severity, self.threads)
        block_moments = {layer: rows[::BATCH_NORM_BLOCK_SIZE] for layer, rows in moments.items()}
        folded = fold_moments(self.get_weights(), self.get_centers(), block_moments)
        self._layout.pack(folded, self._weights)

    def compare_folded(self, samples: Samples, severity: float) -> FoldComparison:
        """Check the last fold: count errors on `samples` with batch statistics and without.

        Both passes see the same augmentation and dropout masks. No state changes.
        """
        samples = self._fill_blocks(samples)
        self._refresh_evaluation_weights()
        folded_program = self._compiler.compile_evaluation(
            self._evaluation_weights, augment=severity > 0, dropout=True
        )
        folded = self._run(folded_program, samples, make_step_coefficients(severity))
        trained = self.evaluate_in_training_mode(samples, severity)
        return FoldComparison(
            sample_count=len(samples),
            training_error_count=int(samples.get_error_mask(trained.predictions).sum()),
            folded_error_count=int(samples.get_error_mask(folded.predictions).sum()),
        )

    def _fill_blocks(self, samples: Samples) -> Samples:
        """Repeat or truncate `samples` to whole blocks, and to at most FOLD_SAMPLE_COUNT."""
        count = min(round_up(len(samples), BATCH_NORM_BLOCK_SIZE), self.FOLD_SAMPLE_COUNT)
        return samples[np.arange(count) % len(samples)]

    def _run(self, program: Program, samples: Samples, coefficients: np.ndarray) -> ForwardResult:
        return ForwardResult.from_result_rows(program.run(samples, coefficients, self.threads))

    @cached_property
    def _evaluation_weights(self) -> np.ndarray:
        """The weights themselves, or a second buffer if gains have to be merged into them."""
        return (
            self._layout.allocate_rows(1)[0] if self.net.batch_norm_gain_layers else self._weights
        )

    def _refresh_evaluation_weights(self) -> None:
        if self.net.batch_norm_gain_layers:
            self._evaluation_weights[:] = self._weights
            self._layout.pack(apply_gains(self.net, self.get_weights()), self._evaluation_weights)

    @cached_property
    def _evaluation_program(self) -> Program:
        return self._compiler.compile_evaluation(self._evaluation_weights)

    @cached_property
    def _moment_probe(self) -> Probe:
        return self._compiler.compile_moment_probe(
            self._weights, self.net.spec.distort.severity > 0
        )
