"""The errors of a classifier before and after a conversion, such as quantization."""

from dataclasses import dataclass

from mnistlm.datasets import ClassificationSplit
from mnistlm.evaluation.classification import count_errors
from mnistlm.models import Model


@dataclass(frozen=True)
class ErrorComparison:
    """Two error counts on the same `patterns` samples of one split. The fields are JSON keys."""

    split: str
    patterns: int
    errors_before: int
    errors_after: int


def compare_errors(
    original: Model, converted: Model, split: ClassificationSplit, threads: int
) -> ErrorComparison:
    """Count the errors of both models on `split`."""
    return ErrorComparison(
        split=split.name,
        patterns=len(split.labels),
        errors_before=count_errors(original, split, threads),
        errors_after=count_errors(converted, split, threads),
    )
