"""The sources of an epoch's samples: a split's own images, or freshly synthesized text lines."""

import numpy as np

from mnistlm.datasets import ClassificationSplit
from mnistlm.datasets.text_lines import END_OF_LABEL, TextLineSplit
from mnistlm.engine import Samples
from mnistlm.models import Model
from mnistlm.training.class_balance import (
    compute_logit_adjustments,
    find_rare_classes,
    oversample_rare_classes,
)
from mnistlm.training.european_ones import add_european_ones, uses_european_ones
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_count, format_list


class EuropeanOnesAdded(Diagnostic, frozen=True):
    fraction: float

    def format_message(self) -> str:
        return f"Redrawn: {self.fraction:.0%} of the 1s, with a European upstroke"


class RareClassesOversampled(Diagnostic, frozen=True):
    class_names: tuple[str, ...]

    def format_message(self) -> str:
        names = format_list(self.class_names)
        return f"These classes are rare, so their images are repeated (train.balance): {names}."


class EpochComposition(Diagnostic, frozen=True):
    """What an epoch of text lines consists of."""

    real_line_count: int
    pass_count: int  # over the real lines
    synthetic_line_count: int

    def format_message(self) -> str:
        parts = []
        if self.pass_count:
            passes = format_count(self.pass_count, "pass")
            parts.append(f"{passes} over {format_count(self.real_line_count, 'line')}")
        if self.synthetic_line_count:
            lines = format_count(self.synthetic_line_count, "line")
            parts.append(f"{lines} composed from single characters")
        return f"Each epoch: {', and '.join(parts)}"


class UnlabeledCharacters(Diagnostic, frozen=True):
    characters: str

    def format_message(self) -> str:
        characters = " ".join(self.characters)
        return f"The model will still read {characters}, but its confidence will leave them out."


class BatchSampler:
    """An epoch is a permutation of `range(sample_count)`, which is materialized in chunks.

    Attributes:
        logit_adjustments: float [class], added to the logits in training only; or None.
        notes, warnings: How the epoch differs from one plain pass over the split.
    """

    def __init__(self, split: ClassificationSplit) -> None:
        self.split = split
        self.sample_count = len(split.labels)
        self.logit_adjustments: np.ndarray | None = None
        self.notes: list[Diagnostic] = []
        self.warnings: list[Diagnostic] = []

    def shuffle(self, rng: np.random.Generator) -> Samples:
        """Return an epoch's permutation and augmentation seed, for `get_batch`."""
        indices = rng.permutation(self.sample_count)
        return Samples(self.split.images, indices, self.split.labels, int(rng.integers(1 << 63)))

    def get_batch(self, selection: Samples) -> Samples:
        """Return the engine's input for a slice of a shuffle. It depends on nothing else."""
        return selection


class ClassificationSampler(BatchSampler):
    """Samples a split's images, with `distort.european_ones` and `train.balance` applied."""

    def __init__(self, split: ClassificationSplit, model: Model) -> None:
        super().__init__(split)
        if uses_european_ones(model):
            fraction = model.net.spec.distort.european_ones
            self.split = add_european_ones(split, model.classes.index("1"), fraction)
            self.notes.append(EuropeanOnesAdded(fraction))
        if model.net.spec.train.balance:
            self._balance_classes(model)

    def _balance_classes(self, model: Model) -> None:
        labels = self.split.labels
        if model.net.loss.has_logits:
            self.logit_adjustments = compute_logit_adjustments(labels, model.net.class_count)
        rare_names = tuple(model.classes[index] for index in find_rare_classes(labels))
        if rare_names:
            self.warnings.append(RareClassesOversampled(rare_names))
        self.split = oversample_rare_classes(self.split)
        self.sample_count = len(self.split.labels)


class TextLineSampler(BatchSampler):
    """The first indices of an epoch cycle through the split's lines; the others are synthesized."""

    def __init__(self, split: ClassificationSplit, model: Model, threads: int) -> None:
        from mnistlm.synthesis import LineSynthesizer

        super().__init__(split)
        options = model.net.strings
        self._threads = threads
        self._synthesizer = None
        characters = split.replay_characters if isinstance(split, TextLineSplit) else split
        if characters:
            self._synthesizer = LineSynthesizer(characters, model.classes, model.net)
        line_count = len(split.labels)
        if isinstance(split, TextLineSplit):
            real_fraction = 1 - options.replay if self._synthesizer else 1
            pass_count = max(round(real_fraction * options.per_epoch / line_count), 1)
            self.sample_count = round(pass_count * line_count / real_fraction)
        else:
            pass_count = 0
            self.sample_count = options.per_epoch
        self._real_count = pass_count * line_count
        synthetic_count = self.sample_count - self._real_count
        self.notes.append(EpochComposition(line_count, pass_count, synthetic_count))
        if options.unlabelled:
            self.warnings.append(UnlabeledCharacters(options.unlabelled))

    def get_batch(self, selection: Samples) -> Samples:
        is_real = selection.indices < self._real_count
        seed = (selection.seed, int(selection.indices[0]))
        parts = []  # (mask within the batch, images, labels)
        if is_real.any():
            rows = selection.indices[is_real] % len(self.split.labels)
            parts.append((is_real, self.split.images[rows], self.split.labels[rows]))
        if self._synthesizer and not is_real.all():
            lines = self._synthesizer.generate_lines(int((~is_real).sum()), seed, self._threads)
            parts.append((~is_real, lines.images, lines.labels))
        images, labels = _interleave_lines(parts, len(selection))
        augmentation_seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        return Samples(images, np.arange(len(selection)), labels, augmentation_seed)


def _interleave_lines(
    parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]], line_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Scatter each (mask, images, labels) into one batch, and pad the labels to one length."""
    _, first_images, _ = parts[0]
    label_length = max(part_labels.shape[1] for _, _, part_labels in parts)
    images = np.empty((line_count, *first_images.shape[1:]), np.uint8)
    labels = np.full((line_count, label_length), END_OF_LABEL, np.int32)
    for mask, part_images, part_labels in parts:
        images[mask] = part_images
        labels[mask, : part_labels.shape[1]] = part_labels
    return images, labels
