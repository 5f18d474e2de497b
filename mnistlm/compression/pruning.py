"""Iterative pruning: remove the least salient weights, retrain, and repeat."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, log2, prod

import numpy as np

from mnistlm.compression import obs
from mnistlm.compression.calibration import CalibrationData, get_trained_severity
from mnistlm.compression.channel_removal import remove_dead_channels
from mnistlm.compression.weight_selection import prune_structured, prune_unstructured
from mnistlm.curvature.session import select_random_samples
from mnistlm.datasets import ClassificationSplit, split_holdout
from mnistlm.engine import CurvatureSession, Tensors
from mnistlm.errors import InputError, format_suggestion
from mnistlm.evaluation.classification import count_errors
from mnistlm.models import Model
from mnistlm.spec import Node
from mnistlm.training.callbacks import ProgressCallback
from mnistlm.training.finetune import build_finetune_network
from mnistlm.training.loop import fit
from mnistlm.utils.diagnostics import Diagnostic, log_diagnostics
from mnistlm.utils.progress import ProgressLogger, track_progress

CRITERIA = ("obs", "obd", "magnitude", "random")
# Samples for the Gauss-Newton diagonal. OBS needs fewer, as it averages over each unit's weights.
CURVATURE_SAMPLE_COUNTS = {"obd": 4096, "obs": 1024}
MAX_BACKWARD_PASSES = 16  # per sample; with more classes, the diagonal is estimated by sampling
ROUND_EFFORT = 2.0  # `train.effort` of the retraining after a round
FINAL_EFFORT_PER_HALVING = 4.0  # the same after the last round, per halving of the parameters
RETRAINING_WARMUP = 0.05  # `train.warmup`
SCHEDULE_EXPONENT = 1.5  # above 1, later rounds remove smaller fractions
SEVERITY_EXPONENT = 1 / 7  # of the density: with 3% of the weights, augmentation is 0.6 as strong
VALIDATION_DIVISOR = 12  # without held-out data, one training sample in this many is scored
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PruningRound:
    """The model after one round. The field names are the keys of `prune --json`."""

    sparsity: float
    nonzero_parameters: int
    connections: int  # with a nonzero weight
    computed_connections: int  # by the engine, which skips whole kernels but not single weights
    errors_before: int  # before retraining
    errors_after: int
    patterns: int  # the number of samples scored


class ScoredOnTrainingSamples(Diagnostic, frozen=True):
    """The samples that pruning scores on were not held out when the model was trained."""

    sample_count: int

    def format_message(self) -> str:
        return (
            f"Pruning scores on {self.sample_count:,} training images that the model may have "
            "been trained on, so its error counts are optimistic. For unbiased counts, train "
            "with --validation N."
        )


@dataclass(frozen=True)
class Pruner:
    """The options of `Recogniser.prune`, and the algorithm that they configure."""

    sparsity: float  # the fraction of the nonzero parameters to remove
    criterion: str = "obs"
    structured: bool = False
    rounds: int | None = None
    epochs: int | None = None  # of retraining, per round
    validation: int | None = None  # training samples to hold out for scoring
    seed: int = 0
    shrink: bool = True  # remove disconnected channels from the network

    def __post_init__(self) -> None:
        if not 0 < self.sparsity < 1:
            raise InputError(f"sparsity must be between 0 and 1, exclusive, got {self.sparsity}")
        if self.rounds is not None and self.rounds < 1:
            raise InputError(f"rounds must be >= 1, got {self.rounds}")
        if self.epochs is not None and self.epochs < 0:
            raise InputError(f"epochs must be >= 0, got {self.epochs}")
        if self.seed < 0:
            raise InputError(f"seed must be >= 0, got {self.seed}")
        if self.criterion not in CRITERIA:
            hint = format_suggestion(self.criterion, CRITERIA)
            raise InputError(f"unknown criterion '{self.criterion}'. {hint}")

    def prune_model(
        self,
        model: Model,
        data: ClassificationSplit,
        threads: int,
        on_round: Callable[[PruningRound], None],
        holdout: ClassificationSplit | None = None,
    ) -> tuple[Model, list[PruningRound]]:
        """Return (the pruned model, the rounds). Round 0 describes the unpruned model.

        Args:
            model: A float classifier.
            data: Its training set.
            threads: For the engine and the solvers.
            on_round: Called after each round.
            holdout: Samples that the model was not trained on, to score each round. They are used
                unless `validation` or the spec's `train.validation` selects part of `data`.
        """
        train_set, validation_set = self._split_data(model, data, holdout)
        initial_count = model.nonzero_parameter_count
        rounds = []
        for round_index, density in enumerate([1.0, *self.compute_density_schedule()]):
            if round_index > 0:
                model = self.remove_weights(model, train_set, int(initial_count * density), threads)
            errors_before = errors_after = count_errors(model, validation_set, threads)
            if round_index > 0 and self.epochs != 0:
                model = self._retrain_model(model, train_set, round_index, threads)
                errors_after = count_errors(model, validation_set, threads)
            result = PruningRound(
                sparsity=1 - model.nonzero_parameter_count / initial_count,
                nonzero_parameters=model.nonzero_parameter_count,
                connections=count_nonzero_connections(model),
                computed_connections=model.net.connection_count,
                errors_before=errors_before,
                errors_after=errors_after,
                patterns=len(validation_set.labels),
            )
            rounds.append(result)
            on_round(result)
        return model, rounds

    def compute_density_schedule(self) -> list[float]:
        """Return the fraction of the parameters that remains after each round."""
        rounds_per_halving = 1 if self.epochs == 0 else 2
        round_count = self.rounds or ceil(self._halving_count * rounds_per_halving)
        densities = []
        for round_index in range(1, round_count + 1):
            progress = 1 - (1 - round_index / round_count) ** SCHEDULE_EXPONENT
            densities.append((1 - self.sparsity) ** progress)
        return densities

    def remove_weights(
        self, model: Model, train_set: ClassificationSplit, max_parameter_count: int, threads: int
    ) -> Model:
        """Prune once, without retraining, to at most `max_parameter_count` nonzero parameters."""
        calibration = CalibrationData(train_set.images, self.seed, threads)
        saliencies = self.compute_saliencies(model, calibration)
        if self.structured:
            pruned = prune_structured(model, saliencies, max_parameter_count, self.shrink)
        else:
            pruned = prune_unstructured(model, saliencies, max_parameter_count)
        if self.criterion == "obs":
            nodes = [node for node in model.net.nodes if is_prunable(node) and node.is_matrix]
            pruned = obs.refit_weights(model, pruned, nodes, calibration)
        return remove_dead_channels(pruned) if self.shrink else pruned

    def compute_saliencies(self, model: Model, calibration: CalibrationData) -> Tensors:
        """Return the cost of removing each weight of each prunable layer, by tensor name."""
        nodes = {f"{node.name}.weight": node for node in model.net.nodes if is_prunable(node)}
        if self.criterion == "random":
            rng = np.random.default_rng([self.seed, model.nonzero_parameter_count])
            return {name: rng.random(model.tensors[name].shape) for name in nodes}
        if self.criterion == "magnitude":
            return {name: model.tensors[name] ** 2 for name in nodes}
        diagonal = self._compute_ggn_diagonal(model, calibration)
        saliencies = {}
        for name, node in track_progress(nodes.items(), "Ranking weights, layers", len(nodes)):
            if self.criterion == "obs" and node.is_matrix:
                saliencies[name] = obs.compute_saliency(model, node, diagonal[name], calibration)
            else:
                saliencies[name] = diagonal[name] * model.tensors[name] ** 2 / 2
        return saliencies

    @property
    def _halving_count(self) -> float:
        return -log2(1 - self.sparsity)

    def _split_data(
        self, model: Model, data: ClassificationSplit, holdout: ClassificationSplit | None
    ) -> tuple[ClassificationSplit, ClassificationSplit]:
        """Return (samples to calibrate and retrain on, samples to score on)."""
        trained_holdout_count = model.net.spec.train.validation
        count = self.validation or trained_holdout_count
        if holdout is not None and not count:
            return data, holdout
        count = count or len(data.labels) // VALIDATION_DIVISOR
        train_set, validation_set = split_holdout(data, count) if count else (data, data)
        if not count or count != trained_holdout_count:
            log_diagnostics(log, [ScoredOnTrainingSamples(len(validation_set.labels))])
        return train_set, validation_set

    def _compute_ggn_diagonal(self, model: Model, calibration: CalibrationData) -> Tensors:
        sample_count = CURVATURE_SAMPLE_COUNTS[self.criterion]
        samples = select_random_samples(calibration.images, sample_count, self.seed)
        severity = calibration.get_severity(model)
        session = CurvatureSession(
            model.net, model.tensors, model.preparation.size, severity, calibration.threads
        )
        session.on_progress = ProgressLogger("Measuring curvature, samples", len(samples)).advance
        return session.compute_ggn_diagonal(samples, MAX_BACKWARD_PASSES)

    def _retrain_model(
        self, model: Model, train_set: ClassificationSplit, round_index: int, threads: int
    ) -> Model:
        """Fine-tune with the model's own settings, on a short schedule that decays to zero.

        Label smoothing and augmentation shrink with the density, as a sparse network underfits.
        """
        spec = model.net.spec
        densities = self.compute_density_schedule()
        density = densities[round_index - 1]
        effort = ROUND_EFFORT
        if round_index == len(densities):
            effort = max(FINAL_EFFORT_PER_HALVING * self._halving_count, ROUND_EFFORT)
        severity = get_trained_severity(spec, len(train_set.labels))
        settings = {
            "train.epochs": self.epochs,
            "train.effort": effort,
            "train.label_smoothing": spec.train.label_smoothing * density,
            "distort.severity": severity * density**SEVERITY_EXPONENT,
            "train.seed": self.seed * 1000 + round_index,
            "train.schedule": "linear",
            "train.warmup": RETRAINING_WARMUP,
            "train.min_rate": 0.0,
        }
        trainable = replace(model, net=build_finetune_network(model, settings))
        progress = ProgressCallback(f"Retraining after round {round_index}")
        trained = fit(trainable, train_set, threads=threads, callbacks=[progress]).model
        return replace(model, tensors=trained.tensors, rollbacks=trained.rollbacks)


def is_prunable(node: Node) -> bool:
    """Return whether pruning may remove the node's weights.

    Frozen layers are excluded, and so are subsampling gains, which each scale a whole channel.
    """
    return bool(node.tensor_shapes) and not node.layer.is_channelwise and not node.frozen


def count_nonzero_connections(model: Model) -> int:
    """Return `Net.connection_count`, minus the prunable connections whose weight is zero."""
    zero_count = 0
    for node in filter(is_prunable, model.net.nodes):
        name = f"{node.name}.weight"
        is_zero = (model.tensors[name] == 0) & node.masks[name]
        if node.wiring:
            weight_indices = node.wiring.links[:, 2]
            zero_count += int(is_zero[weight_indices].sum())
        else:
            zero_count += int(is_zero.sum()) * prod(node.shape[1:])
    return model.net.connection_count - zero_count
