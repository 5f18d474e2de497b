"""The data of a report. This is the only part of it that reads runs or evaluates a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mnistlm.curvature.spectrum import CoarseDensity, estimate_coarse_density
from mnistlm.datasets import ClassificationSplit
from mnistlm.engine import Samples
from mnistlm.errors import InputError
from mnistlm.evaluation.classification import Evaluation
from mnistlm.evaluation.sequence import SequenceEvaluation
from mnistlm.models import AnyModel, Model
from mnistlm.models.serialization import MODEL_FILE, find_model_file
from mnistlm.recogniser import Recogniser
from mnistlm.training.callbacks import Epoch
from mnistlm.training.run_directory import RunDirectory
from mnistlm.training.tasks import get_task
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.paths import PathLike
from mnistlm.visualization.image_grids import sample_augmentations


@dataclass(frozen=True)
class RunHistory:
    name: str
    epochs: list[Epoch]  # empty if the model has no training log


@dataclass(frozen=True)
class SampleActivations:
    index: int  # within the evaluated split
    label: str
    image: np.ndarray  # uint8, preprocessed
    layer_outputs: dict[str, np.ndarray]  # [channel, height, width] by layer, in network order


@dataclass(frozen=True)
class ReportData:
    """Everything that the page shows.

    The fields with defaults are filled only for a classifier, from an ensemble's first member.
    """

    model: AnyModel
    runs: list[RunHistory]  # the model's own first
    split: ClassificationSplit  # as evaluated
    evaluation: Evaluation | SequenceEvaluation
    diagnostics: list[Diagnostic]  # of the evaluation
    spectrum: CoarseDensity | None = None
    activations: list[SampleActivations] = field(default_factory=list)
    augmentations: np.ndarray | None = None  # see `sample_augmentations`


def load_run_history(source: PathLike | Recogniser, number: int) -> RunHistory:
    """Return a model's name and epochs. A model in memory is named by its `number`."""
    if isinstance(source, Recogniser):
        return RunHistory(f"Model {number}", source.outcome.history if source.outcome else [])
    path = find_model_file(source)
    if path.name != MODEL_FILE:  # a directory's log is of its own model, not of other files in it
        return RunHistory(path.stem, [])
    return RunHistory(path.resolve().parent.name, RunDirectory(path.parent).read_history())


def collect_report_data(
    model: AnyModel,
    split: ClassificationSplit,
    runs: list[RunHistory],
    sample_indices: Sequence[int],
    threads: int,
) -> ReportData:
    """Evaluate `model` on `split`, and compute a classifier's spectrum and activations.

    Args:
        sample_indices: The samples whose activations are computed. If empty, they are the first
            sample and the most confident mistake.
    """
    for index in sample_indices:
        if not 0 <= index < len(split.labels):
            raise InputError(
                f"a sample index (--pattern) must be from 0 to {len(split.labels) - 1}, got {index}"
            )
    member = model.members[0]
    task_evaluation = get_task(member.net).evaluate(model, split, threads)
    evaluation = task_evaluation.result
    if isinstance(evaluation, SequenceEvaluation):
        return ReportData(
            model, runs, task_evaluation.split, evaluation, task_evaluation.diagnostics
        )
    indices = dict.fromkeys(sample_indices or _choose_default_samples(evaluation))
    augmentations = None
    if member.net.spec.distort.severity:
        augmentations = sample_augmentations(member.net, split.images, split.labels)
    return ReportData(
        model,
        runs,
        split,
        evaluation,
        task_evaluation.diagnostics,
        spectrum=estimate_coarse_density(member, split.images, threads),
        activations=[_compute_activations(member, split, index) for index in indices],
        augmentations=augmentations,
    )


def _choose_default_samples(evaluation: Evaluation) -> list[int]:
    if not evaluation.mistakes:
        return [0]
    return [0, max(evaluation.mistakes, key=lambda mistake: mistake.score).index]


def _compute_activations(model: Model, split: ClassificationSplit, index: int) -> SampleActivations:
    outputs = model.inference_session.compute_activations(Samples(split.images, np.array([index])))
    output_layer = model.net.nodes[-1].name
    if output_layer not in outputs:  # an rbf layer is computed as part of the loss
        outputs[output_layer] = model.predict_scores(split.images[[index]], 1)[:, :, None, None]
    return SampleActivations(
        index=index,
        label=model.classes[split.labels[index]],
        image=split.images[index],
        layer_outputs={node.name: outputs[node.name][0] for node in model.net.nodes},
    )
