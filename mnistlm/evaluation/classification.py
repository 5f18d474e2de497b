"""Evaluation of a classifier. The fields of the results are the keys of `evaluate --json`."""

from dataclasses import dataclass

import numpy as np

from mnistlm.datasets import ClassificationSplit
from mnistlm.evaluation.metrics import compute_rejection_curve, compute_wilson_interval
from mnistlm.imaging.measurements import is_normalized
from mnistlm.models import AnyModel
from mnistlm.utils.diagnostics import Diagnostic

REJECTED_FRACTIONS = (0.0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
HIGH_ERROR_RATE = 0.1  # from which a cause is looked for
MAX_DIAGNOSIS_SAMPLE_COUNT = 500
MIN_TRANSPOSE_SAMPLE_COUNT = 10  # with fewer, a lower error rate when transposed may be chance
MIN_NORMALIZED_FRACTION = 0.5  # of the images, that should be centered and sized as in training


@dataclass(frozen=True)
class Mistake:
    """A misclassified sample."""

    index: int
    label: str
    predicted: str
    score: float  # of the predicted class
    label_score: float
    source: str | None  # path of the image file, if there is one


@dataclass(frozen=True)
class ClassScore:
    """Precision, recall and F1 score of one class."""

    label: str
    patterns: int  # samples with this label
    precision: float | None  # None if the class was never predicted
    recall: float | None  # None if no sample has this label
    f1: float | None  # None if the class is neither a label nor a prediction


@dataclass(frozen=True)
class Rejection:
    """The result of rejecting samples whose two highest scores differ by less than `margin`."""

    share: float  # rejected fraction
    rejected: int
    margin: float
    errors: int
    error_rate: float

    @property
    def threshold(self) -> float:
        """The lowest confidence that is accepted."""
        return self.margin


@dataclass(frozen=True)
class Evaluation:
    """A classifier's results on one split."""

    split: str
    errors: int
    patterns: int  # samples
    error_rate: float
    accuracy: float
    macro_f1: float  # the mean over the classes that have an F1 score
    interval: tuple[float, float]  # Wilson's, at 95%
    loss: float
    classes: tuple[str, ...]
    confusion: list[list[int]]  # [true class][predicted class]
    mistakes: list[Mistake]
    by_class: list[ClassScore]
    rejection: list[Rejection]

    def __repr__(self) -> str:
        return (
            f"Evaluation({self.errors:,} errors in {self.patterns:,} samples, "
            f"accuracy {self.accuracy:.2%})"
        )


class ImagesLookTransposed(Diagnostic, frozen=True):
    """Transposing the images halves the error rate."""

    def format_message(self) -> str:
        return "The images seem to have rows and columns swapped. Try --transpose."


class ImagesNotNormalized(Diagnostic, frozen=True):
    """Most images differ from the training images in position or size."""

    def format_message(self) -> str:
        return (
            "Most of these images are not centred and sized as the model's training images were. "
            "They were scored as they are; --prepare clean would bring them to that form."
        )


def compute_error_mask(model: AnyModel, split: ClassificationSplit, threads: int) -> np.ndarray:
    """Return bool [sample], True where the highest score is not the label's."""
    return model.predict_scores(split.images, threads).argmax(axis=1) != split.labels


def count_errors(model: AnyModel, split: ClassificationSplit, threads: int) -> int:
    """Return the number of misclassified samples."""
    return int(compute_error_mask(model, split, threads).sum())


def evaluate_classifier(model: AnyModel, split: ClassificationSplit, threads: int) -> Evaluation:
    """Compute every classification metric of `model` on `split`."""
    output = model.evaluate(split.images, split.labels, threads)
    scores = output.scores
    labels = split.labels
    classes = model.classes
    predictions = scores.argmax(axis=1)
    error_mask = predictions != labels
    confusion = _compute_confusion_matrix(labels, predictions, len(classes))
    mistakes = [
        Mistake(
            index=index,
            label=classes[labels[index]],
            predicted=classes[predictions[index]],
            score=float(scores[index, predictions[index]]),
            label_score=float(scores[index, labels[index]]),
            source=split.sources[index] if split.sources else None,
        )
        for index in np.flatnonzero(error_mask).tolist()
    ]
    top_scores = np.partition(scores, -2, axis=1)
    margins = top_scores[:, -1] - top_scores[:, -2]
    curve = compute_rejection_curve(margins, error_mask, REJECTED_FRACTIONS)
    class_scores = _compute_class_scores(confusion, classes)
    return Evaluation(
        split=split.name,
        errors=len(mistakes),
        patterns=len(labels),
        error_rate=len(mistakes) / len(labels),
        accuracy=1 - len(mistakes) / len(labels),
        macro_f1=float(np.mean([score.f1 for score in class_scores if score.f1 is not None])),
        interval=compute_wilson_interval(len(mistakes), len(labels)),
        loss=float(output.losses.mean(dtype=np.float64)),
        classes=classes,
        confusion=confusion.tolist(),
        mistakes=mistakes,
        by_class=class_scores,
        rejection=[Rejection(*point) for point in curve],
    )


def diagnose_errors(
    model: AnyModel, split: ClassificationSplit, result: Evaluation, threads: int
) -> list[Diagnostic]:
    """Return the likely cause of a high error rate, if an option would remove it."""
    if result.error_rate < HIGH_ERROR_RATE:
        return []
    stride = len(split.labels) // MAX_DIAGNOSIS_SAMPLE_COUNT + 1
    subset = split.take(np.arange(0, len(split.labels), stride))
    images = subset.images
    is_square = images.shape[1] == images.shape[2]
    if is_square and len(images) >= MIN_TRANSPOSE_SAMPLE_COUNT:
        transposed = ClassificationSplit(np.ascontiguousarray(images.swapaxes(1, 2)), subset.labels)
        if compute_error_mask(model, transposed, threads).mean() < result.error_rate / 2:
            return [ImagesLookTransposed()]
    normalization = model.preparation.normalization
    is_grayscale = images.ndim == 3
    # A minimum peak above 255 marks a normalization whose statistics were never measured.
    if not is_grayscale or not normalization or normalization.min_statistics[0] > 255:
        return []
    if is_normalized(images, normalization).mean() < MIN_NORMALIZED_FRACTION:
        return [ImagesNotNormalized()]
    return []


def _compute_confusion_matrix(
    labels: np.ndarray, predictions: np.ndarray, class_count: int
) -> np.ndarray:
    """Return int [true class, predicted class]."""
    cells = labels.astype(int) * class_count + predictions
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def _compute_class_scores(confusion: np.ndarray, classes: tuple[str, ...]) -> list[ClassScore]:
    correct_counts = confusion.diagonal().tolist()
    predicted_counts = confusion.sum(axis=0).tolist()
    label_counts = confusion.sum(axis=1).tolist()
    return [
        ClassScore(
            label=name,
            patterns=label_count,
            precision=correct_count / predicted_count if predicted_count else None,
            recall=correct_count / label_count if label_count else None,
            f1=2 * correct_count / (predicted_count + label_count)
            if predicted_count + label_count
            else None,
        )
        for name, correct_count, predicted_count, label_count in zip(
            classes, correct_counts, predicted_counts, label_counts, strict=True
        )
    ]
