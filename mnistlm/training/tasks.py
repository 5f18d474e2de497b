"""Everything that differs between classifying images and reading text lines with CTC.

To add a task, subclass `Task` and return it from `get_task`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mnistlm.datasets import (
    ClassificationSplit,
    Dataset,
    LineConstraints,
    ModelInputSpec,
    TextLineSplit,
    split_holdout,
)
from mnistlm.errors import InputError
from mnistlm.imaging import MNIST_CONFIG, PreprocessConfig
from mnistlm.imaging.config import Size
from mnistlm.imaging.config_selection import InputConstraints, compute_input_size
from mnistlm.models import AnyModel, Model
from mnistlm.spec import Net, apply_settings
from mnistlm.spec.values import NUMBER_CLASSES
from mnistlm.training import class_balance
from mnistlm.training.replay import DIGITS, REPLAY_SAMPLE_COUNT, starts_with_digits
from mnistlm.training.samplers import BatchSampler, ClassificationSampler, TextLineSampler
from mnistlm.utils.diagnostics import Diagnostic

if TYPE_CHECKING:  # imported on first use, which keeps start-up short
    from mnistlm.evaluation.classification import Evaluation
    from mnistlm.evaluation.sequence import SequenceEvaluation

MIN_EVALUATION_LINE_COUNT = 200  # synthesized from a split of characters
MAX_EVALUATION_LINE_COUNT = 2000
MIN_NEW_CLASS_COUNT = 2  # for a set without the base model's classes to replace them
UNNORMALIZED_STEP_SCALE = 0.07  # on the rate of a CTC net that loses its batch normalization
# Real lines are few, so they are augmented in all the ways that synthesized lines vary.
CTC_FINETUNE_SETTINGS: dict[str, Any] = {
    "train.effort": 6.5,
    "train.warmup": 0.1,
    "strings.data": "auto",
    "strings.per_epoch": 10_000,
    "distort.fade": 0.0,
    "distort.rotation": 2.5,
    "distort.scale": 0.14,
    "distort.shear": 0.35,
    "distort.shift": 2.5,
    "distort.thickness": 0.6,
    "distort.contrast": 0.2,
}


@dataclass(frozen=True)
class AdaptableInput:
    """Which parts of a spec may follow the dataset."""

    size: bool = False
    channels: bool = False
    line_width: bool = False
    numbers: bool = False  # `strings.numbers`


FIXED_INPUT = AdaptableInput()


class LinesSynthesized(Diagnostic, frozen=True):
    def format_message(self) -> str:
        return "The set holds single characters, so lines are composed from them."


@dataclass(frozen=True)
class TaskEvaluation:
    result: "Evaluation | SequenceEvaluation"
    split: ClassificationSplit  # as it was scored
    diagnostics: list[Diagnostic]


class Task(ABC):
    """How data is loaded, sampled and evaluated for one net."""

    extra_output_names: ClassVar[tuple[str, ...]] = ()  # of the outputs after the classes

    def __init__(self, net: Net) -> None:
        self.net = net

    # Loading

    @abstractmethod
    def get_input_constraints(self, adaptable: AdaptableInput = FIXED_INPUT) -> InputConstraints:
        """Return what the net requires of a dataset, and what the dataset may decide."""

    @abstractmethod
    def infer_input_settings(
        self, preparation: PreprocessConfig, classes: tuple[str, ...], adaptable: AdaptableInput
    ) -> dict[str, Any]:
        """Return the spec keys that fit the net's input to images that were preprocessed so."""

    @abstractmethod
    def get_model_input(self, model: AnyModel) -> ModelInputSpec:
        """Return what a trained model fixes about the data that is loaded for it."""

    def prepare_split(
        self, split: ClassificationSplit, classes: tuple[str, ...], threads: int = 1
    ) -> ClassificationSplit:
        """Return a loaded split as samples that the net can score, the same every time."""
        return split

    def split_train_validation(
        self, dataset: Dataset
    ) -> tuple[ClassificationSplit, ClassificationSplit]:
        """Return the split to train on, and the split to score after each epoch."""
        validation_size = self.net.spec.train.validation
        if validation_size:
            train_set, validation_set = split_holdout(dataset.train, validation_size)
        else:
            train_set = dataset.train
            validation_set = dataset.validation or dataset.test
        return train_set, self.prepare_split(validation_set, dataset.classes)

    def require_classification(self, purpose: str) -> None:
        """Raise InputError, which names `purpose`, unless the net gives one class per image."""
        raise InputError(
            f"{purpose} needs a net of single characters, and this spec reads lines "
            f"(loss = '{self.net.spec.loss}')"
        )

    # Sampling

    @abstractmethod
    def create_sampler(
        self, model: Model, train_set: ClassificationSplit, threads: int
    ) -> BatchSampler:
        """Return the source of each epoch's samples."""

    def find_rare_classes(self, class_counts: Sequence[int]) -> np.ndarray:
        """Return the indices of the classes that `train.balance` would oversample."""
        return np.empty(0, int)

    # Evaluation

    @abstractmethod
    def evaluate(self, model: AnyModel, split: ClassificationSplit, threads: int) -> TaskEvaluation:
        """Compute every metric of `model` on a loaded split."""

    @abstractmethod
    def compute_error_mask(
        self,
        model: Model,
        split: ClassificationSplit,
        threads: int,
        trainer_error_mask: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return bool [sample] for a prepared split, True where `evaluate` counts an error.

        `trainer_error_mask` is the trainer's own result for that split and model, if it has one.
        """

    # Fine-tuning

    def get_finetune_settings(self) -> dict[str, Any]:
        """Return the task's changes to the spec of a trained net, for fine-tuning it."""
        return {}

    def select_finetune_classes(self, dataset: Dataset, base_class_count: int) -> Dataset:
        """Return the dataset, whose classes start with the base model's, with those to keep."""
        return dataset

    def infer_finetune_settings(self, dataset: Dataset) -> dict[str, Any]:
        """Return the spec keys that the fine-tuning data decides."""
        return {}

    @abstractmethod
    def needs_replay(self, base_model: Model, dataset: Dataset) -> bool:
        """Return whether fine-tuning on `dataset` alone would make the model forget its digits."""

    def find_trained_classes(self, dataset: Dataset, uses_replay: bool) -> set[str]:
        """Return the names of the classes that occur in the training samples."""
        names = {dataset.classes[index] for index in np.unique(dataset.train.class_indices)}
        return names | set(DIGITS) if uses_replay else names


class ClassificationTask(Task):
    """One class for each image."""

    def get_input_constraints(self, adaptable: AdaptableInput = FIXED_INPUT) -> InputConstraints:
        net = self.net

        def accepts_size(size: Size) -> bool:
            if not adaptable.size:
                return False
            try:
                apply_settings(net, {"input.size": size})
            except InputError:  # a kernel does not fit, or the net exceeds a limit
                return False
            return True

        adapts_channels = adaptable.channels and not net.spec.input.deslant
        channels = None if adapts_channels else net.channels
        return InputConstraints(net.input_size, channels, accepts_size)

    def infer_input_settings(
        self, preparation: PreprocessConfig, classes: tuple[str, ...], adaptable: AdaptableInput
    ) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        constraints = self.get_input_constraints(adaptable)
        has_plain_background = preparation.max_border_mean is not None
        size = compute_input_size(preparation.size, constraints, has_plain_background)
        if size != self.net.input_size and constraints.accepts_size(size):
            settings["input.size"] = size
        if constraints.channels is None and preparation.channels != self.net.channels:
            settings["input.channels"] = preparation.channels
        return settings

    def get_model_input(self, model: AnyModel) -> ModelInputSpec:
        return ModelInputSpec(model.preparation, model.classes, model.dataset_fingerprint)

    def require_classification(self, purpose: str) -> None:
        return None

    def create_sampler(
        self, model: Model, train_set: ClassificationSplit, threads: int
    ) -> BatchSampler:
        return ClassificationSampler(train_set, model)

    def find_rare_classes(self, class_counts: Sequence[int]) -> np.ndarray:
        if not any(class_counts):
            return np.empty(0, int)
        labels = np.repeat(np.arange(len(class_counts)), class_counts)
        return class_balance.find_rare_classes(labels)

    def evaluate(self, model: AnyModel, split: ClassificationSplit, threads: int) -> TaskEvaluation:
        from mnistlm.evaluation.classification import diagnose_errors, evaluate_classifier

        result = evaluate_classifier(model, split, threads)
        diagnostics = diagnose_errors(model, split, result, threads)
        return TaskEvaluation(result, split, diagnostics)

    def compute_error_mask(
        self,
        model: Model,
        split: ClassificationSplit,
        threads: int,
        trainer_error_mask: np.ndarray | None = None,
    ) -> np.ndarray:
        if trainer_error_mask is not None:
            return trainer_error_mask
        from mnistlm.evaluation.classification import compute_error_mask

        return compute_error_mask(model, split, threads)

    def select_finetune_classes(self, dataset: Dataset, base_class_count: int) -> Dataset:
        """Drop the base model's classes if the dataset has none of them, and is a new problem."""
        splits = [split for split in (dataset.train, dataset.test, dataset.validation) if split]
        has_base_class = any(split.labels.min() < base_class_count for split in splits)
        if has_base_class or len(dataset.classes) - base_class_count < MIN_NEW_CLASS_COUNT:
            return dataset
        return dataset.drop_leading_classes(base_class_count)

    def needs_replay(self, base_model: Model, dataset: Dataset) -> bool:
        return (
            dataset.preparation == MNIST_CONFIG
            and starts_with_digits(dataset.classes)
            and starts_with_digits(base_model.classes)
            and len(dataset.train.labels) < REPLAY_SAMPLE_COUNT
        )


class CtcTask(Task):
    """A sequence of classes for each text line. Lines are synthesized from a set of characters."""

    extra_output_names = ("blank",)

    def get_input_constraints(self, adaptable: AdaptableInput = FIXED_INPUT) -> LineConstraints:
        return LineConstraints.from_network(
            self.net, free_width=adaptable.line_width, free_numbers=adaptable.numbers
        )

    def infer_input_settings(
        self, preparation: PreprocessConfig, classes: tuple[str, ...], adaptable: AdaptableInput
    ) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        height, width = self.net.input_size
        if preparation.size[1] != width:
            settings["input.size"] = (height, preparation.size[1])
        if self.net.strings.numbers and not set(classes) >= set(NUMBER_CLASSES):
            settings["strings.numbers"] = False
        return settings

    def get_model_input(self, model: AnyModel) -> ModelInputSpec:
        constraints = self.get_input_constraints()
        return ModelInputSpec(
            model.preparation, model.classes, model.dataset_fingerprint, constraints
        )

    def prepare_split(
        self, split: ClassificationSplit, classes: tuple[str, ...], threads: int = 1
    ) -> TextLineSplit:
        if isinstance(split, TextLineSplit):
            return split
        from mnistlm.synthesis import LineSynthesizer

        count = min(max(len(split.labels), MIN_EVALUATION_LINE_COUNT), MAX_EVALUATION_LINE_COUNT)
        lines = LineSynthesizer(split, classes, self.net).generate_lines(count, [0], threads)
        return TextLineSplit(
            lines.images, lines.labels, name=split.name, full_width_images=list(lines.images)
        )

    def create_sampler(
        self, model: Model, train_set: ClassificationSplit, threads: int
    ) -> BatchSampler:
        return TextLineSampler(train_set, model, threads)

    def evaluate(self, model: AnyModel, split: ClassificationSplit, threads: int) -> TaskEvaluation:
        from mnistlm.evaluation.sequence import evaluate_sequences

        lines = self.prepare_split(split, model.classes, threads)
        result = evaluate_sequences(model.members[0], lines, threads)
        return TaskEvaluation(result, lines, [] if lines is split else [LinesSynthesized()])

    def compute_error_mask(
        self,
        model: Model,
        split: ClassificationSplit,
        threads: int,
        trainer_error_mask: np.ndarray | None = None,
    ) -> np.ndarray:
        """The trainer scores lines at the training width, so its result is not used."""
        from mnistlm.evaluation.sequence import evaluate_sequences

        lines = self.prepare_split(split, model.classes, threads)
        return evaluate_sequences(model, lines, threads).error_mask

    def get_finetune_settings(self) -> dict[str, Any]:
        spec = self.net.spec
        # After an earlier fine-tuning the rate is already low, and a normalized step is relative.
        if not self.net.batch_norm_layers or spec.train.optimizer == "kronecker-lm":
            return CTC_FINETUNE_SETTINGS
        return CTC_FINETUNE_SETTINGS | {
            "train.rate": UNNORMALIZED_STEP_SCALE * (spec.train.rate or 0),
            "train.max_step": UNNORMALIZED_STEP_SCALE * spec.max_step,
        }

    def infer_finetune_settings(self, dataset: Dataset) -> dict[str, Any]:
        train_set = dataset.train
        ignored = train_set.ignored_classes if isinstance(train_set, TextLineSplit) else []
        characters = "".join(dataset.classes[index] for index in ignored)
        return {"strings.unlabelled": characters or None}

    def needs_replay(self, base_model: Model, dataset: Dataset) -> bool:
        """Real lines need replay however many they are: they seldom cover every style and sign."""
        if not self.net.strings.numbers or not starts_with_digits(dataset.classes):
            return False
        if isinstance(dataset.train, TextLineSplit):
            return self.net.strings.replay > 0
        return len(dataset.train.labels) < REPLAY_SAMPLE_COUNT

    def find_trained_classes(self, dataset: Dataset, uses_replay: bool) -> set[str]:
        names = super().find_trained_classes(dataset, uses_replay)
        synthesizes_lines = uses_replay or not isinstance(dataset.train, TextLineSplit)
        if self.net.strings.numbers and synthesizes_lines:
            return names | set(NUMBER_CLASSES)
        return names


def get_task(net: Net) -> Task:
    """Return the task that the net's loss implies."""
    return CtcTask(net) if net.is_ctc else ClassificationTask(net)
