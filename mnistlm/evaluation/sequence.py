"""Evaluation of a CTC model. The fields of the results are the keys of `evaluate --json`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mnistlm.datasets.text_lines import TextLineSplit
from mnistlm.evaluation.metrics import (
    compute_edit_distance,
    compute_rejection_curve,
    compute_wilson_interval,
)
from mnistlm.models import Model
from mnistlm.ocr.ctc_decode import MIN_PROBABILITY, compute_mean_probability
from mnistlm.ocr.ctc_recognizer import decode_lines

REJECTED_FRACTIONS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.6)
CHUNK_LINE_COUNT = 4096  # lines whose scores are in memory at once


@dataclass(frozen=True)
class Misreading:
    """A line whose predicted text differs from its label."""

    index: int
    label: str
    predicted: str
    confidence: float
    source: str | None  # path of the image file, if there is one


@dataclass(frozen=True)
class Rejection:
    """The result of rejecting lines that are read with less than this `confidence`."""

    share: float  # rejected fraction
    rejected: int
    confidence: float
    errors: int
    error_rate: float

    @property
    def threshold(self) -> float:
        """The lowest confidence that is accepted."""
        return self.confidence


@dataclass(frozen=True)
class SequenceEvaluation:
    """A CTC model's results on one split of text lines.

    `passed_over` lists the characters that occur in no label, such as the decimal points of
    amounts that were labeled by their digits. Every figure but `exact_errors` ignores them.
    """

    split: str
    errors: int  # lines with any error
    patterns: int  # lines
    error_rate: float
    accuracy: float  # the fraction of lines without an error
    string_error_rate: float  # equal to error_rate
    interval: tuple[float, float]  # Wilson's, at 95%
    character_errors: int  # insertions, deletions and substitutions
    characters: int
    character_error_rate: float
    loss: float
    classes: tuple[str, ...]
    passed_over: tuple[str, ...]
    exact_errors: int
    mistakes: list[Misreading]
    rejection: list[Rejection]

    @property
    def error_mask(self) -> np.ndarray:
        """bool [line], True where the predicted text is wrong."""
        return np.isin(np.arange(self.patterns), [mistake.index for mistake in self.mistakes])

    def __repr__(self) -> str:
        return f"SequenceEvaluation({self.errors:,} errors in {self.patterns:,} lines)"


@dataclass(frozen=True)
class _LinePrediction:
    class_indices: list[int]  # without the ignored classes
    confidence: float
    label_probability: float
    is_exact: bool  # equal to the label even before the ignored classes are removed


def evaluate_sequences(model: Model, lines: TextLineSplit, threads: int) -> SequenceEvaluation:
    """Compute string and character error rates. Each line is read at its own width."""
    labels = lines.texts
    predictions = list(_predict_lines(model, lines, threads))
    distances = np.array(
        [
            compute_edit_distance(prediction.class_indices, label)
            for prediction, label in zip(predictions, labels, strict=True)
        ]
    )

    def to_text(class_indices: list[int]) -> str:
        return "".join(model.classes[index] for index in class_indices)

    mistakes = [
        Misreading(
            index=index,
            label=to_text(labels[index]),
            predicted=to_text(predictions[index].class_indices),
            confidence=predictions[index].confidence,
            source=lines.sources[index] if lines.sources else None,
        )
        for index in np.flatnonzero(distances).tolist()
    ]
    character_count = sum(map(len, labels))
    confidences = np.array([prediction.confidence for prediction in predictions])
    label_probabilities = np.array([prediction.label_probability for prediction in predictions])
    curve = compute_rejection_curve(confidences, distances > 0, REJECTED_FRACTIONS)
    return SequenceEvaluation(
        split=lines.name,
        errors=len(mistakes),
        patterns=len(labels),
        error_rate=len(mistakes) / len(labels),
        accuracy=1 - len(mistakes) / len(labels),
        string_error_rate=len(mistakes) / len(labels),
        interval=compute_wilson_interval(len(mistakes), len(labels)),
        character_errors=int(distances.sum()),
        characters=character_count,
        character_error_rate=float(distances.sum() / max(character_count, 1)),
        loss=float(-np.log(np.maximum(label_probabilities, MIN_PROBABILITY)).mean()),
        classes=model.classes,
        passed_over=tuple(model.classes[index] for index in lines.ignored_classes),
        exact_errors=sum(not prediction.is_exact for prediction in predictions),
        mistakes=mistakes,
        rejection=[Rejection(*point) for point in curve],
    )


def _predict_lines(model: Model, lines: TextLineSplit, threads: int) -> Iterator[_LinePrediction]:
    ignored = lines.ignored_classes
    labels = lines.texts
    for start in range(0, len(labels), CHUNK_LINE_COUNT):
        chunk = slice(start, start + CHUNK_LINE_COUNT)
        decoded_lines = decode_lines(model, lines.full_width_images[chunk], threads)
        for line, label in zip(decoded_lines, labels[chunk], strict=True):
            class_indices = line.get_class_indices(model.classes)
            predicted = [index for index in class_indices if index not in ignored]
            confidence = compute_mean_probability(predicted, line.variant_scores, ignored)
            if predicted == label:
                label_probability = confidence
            else:
                label_probability = compute_mean_probability(label, line.variant_scores, ignored)
            is_exact = class_indices == label
            yield _LinePrediction(predicted, confidence, label_probability, is_exact)
