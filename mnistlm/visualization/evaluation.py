"""An evaluation in the terminal: error rate, confusions, rejection curve and mistakes."""

from collections import Counter
from typing import NamedTuple

from mnistlm.evaluation.classification import Evaluation
from mnistlm.evaluation.sequence import SequenceEvaluation
from mnistlm.utils.formatting import format_count
from mnistlm.visualization.console import (
    format_cell,
    format_percent,
    print_heading,
    print_result,
    print_table,
    stdout_console,
)

MAX_LISTED_COUNT = 10  # rows of the tables of mistakes and of confusions
MIN_COLUMN_WIDTH = 2  # characters, with padding
SPLIT_ADJECTIVES = {"all": "", "train": "training "}


class _MistakeRow(NamedTuple):
    source: str
    label: str
    predicted: str
    confidence: float


def format_headline(evaluation: Evaluation | SequenceEvaluation) -> str:
    """Return one line with the error count and rate, its 95% interval, accuracy and loss."""
    low, high = evaluation.interval
    adjective = SPLIT_ADJECTIVES.get(evaluation.split, f"{evaluation.split} ")
    noun = "line" if isinstance(evaluation, SequenceEvaluation) else "sample"
    errors = format_count(evaluation.errors, "error")
    samples = format_count(evaluation.patterns, adjective + noun)
    return (
        f"{errors} in {samples}: {evaluation.error_rate:.2%} "
        f"(95% interval {low:.2%} to {high:.2%}), accuracy {evaluation.accuracy:.2%}, "
        f"loss {evaluation.loss:.4f}"
    )


def count_confusions(evaluation: Evaluation) -> list[tuple[str, str, int]]:
    """Return (label, prediction, count) for each pair that occurs, the most frequent first.

    The cost is linear in the mistakes, whereas the confusion matrix is quadratic in the classes.
    """
    counts = Counter((mistake.label, mistake.predicted) for mistake in evaluation.mistakes)
    class_indices = {name: index for index, name in enumerate(evaluation.classes)}
    pairs = sorted(counts, key=lambda pair: (-counts[pair], *map(class_indices.get, pair)))
    return [(label, predicted, counts[label, predicted]) for label, predicted in pairs]


def print_evaluation(evaluation: Evaluation | SequenceEvaluation, all_mistakes: bool) -> None:
    """Print the evaluation, with the most confident mistakes or `all_mistakes`."""
    print_result(format_headline(evaluation), "bold")
    if isinstance(evaluation, SequenceEvaluation):
        _print_sequence_evaluation(evaluation, all_mistakes)
    else:
        _print_classifier_evaluation(evaluation, all_mistakes)


def _print_classifier_evaluation(evaluation: Evaluation, all_mistakes: bool) -> None:
    if _confusion_matrix_fits(evaluation):
        _print_confusion_matrix(evaluation)
    else:
        print_heading("Most frequent confusions (--json has the whole matrix)")
        confusions = count_confusions(evaluation)[:MAX_LISTED_COUNT]
        print_table(["label", "predicted", "samples"], confusions, text_column_count=2)
    print_heading(f"By class (macro F1 {evaluation.macro_f1:.2%})")
    class_rows = (
        [
            score.label,
            score.patterns,
            *map(format_percent, (score.precision, score.recall, score.f1)),
        ]
        for score in evaluation.by_class
    )
    print_table(["class", "samples", "precision", "recall", "F1"], class_rows)
    print_heading("Rejecting the samples with the smallest margin between the top two scores")
    _print_rejection_curve(evaluation, "margin")
    mistakes = [
        _MistakeRow(
            mistake.source or str(mistake.index), mistake.label, mistake.predicted, mistake.score
        )
        for mistake in evaluation.mistakes
    ]
    _print_mistakes(["sample", "label", "predicted", "score"], mistakes, all_mistakes)


def _print_sequence_evaluation(evaluation: SequenceEvaluation, all_mistakes: bool) -> None:
    print_result(
        f"String error rate {evaluation.string_error_rate:.2%}; "
        f"character error rate {evaluation.character_error_rate:.2%} "
        f"({evaluation.character_errors:,} in {evaluation.characters:,})"
    )
    if evaluation.exact_errors != evaluation.errors:
        ignored = " ".join(evaluation.passed_over)
        print_result(
            f"If {ignored} were not ignored, there would be {evaluation.exact_errors:,} errors."
        )
    print_heading("Rejecting the least confident lines")
    _print_rejection_curve(evaluation, "confidence")
    mistakes = [
        _MistakeRow(
            mistake.source or str(mistake.index),
            mistake.label,
            mistake.predicted,
            mistake.confidence,
        )
        for mistake in evaluation.mistakes
    ]
    _print_mistakes(["line", "label", "predicted", "confidence"], mistakes, all_mistakes)


def _print_rejection_curve(evaluation: Evaluation | SequenceEvaluation, criterion: str) -> None:
    """Print the errors that remain when the samples below each threshold are rejected."""
    rows = (
        [
            format_percent(point.share),
            point.threshold,
            point.errors,
            format_percent(point.error_rate),
        ]
        for point in evaluation.rejection
    )
    headers = ["rejected", f"{criterion} under", "errors", "error rate"]
    print_table(headers, rows, text_column_count=0)


def _print_mistakes(headers: list[str], rows: list[_MistakeRow], all_mistakes: bool) -> None:
    if not rows:
        return
    heading = "Mistakes"
    if not all_mistakes:
        if len(rows) > MAX_LISTED_COUNT:
            heading += f": the {MAX_LISTED_COUNT} most confident (--mistakes lists all)"
        rows = sorted(rows, key=lambda row: -row.confidence)[:MAX_LISTED_COUNT]
    print_heading(heading)
    print_table(headers, rows, text_column_count=3)


def _confusion_matrix_fits(evaluation: Evaluation) -> bool:
    """Return whether the confusion matrix is no wider than the terminal."""
    if MIN_COLUMN_WIDTH * len(evaluation.classes) > stdout_console.width:
        return False
    columns = zip(*evaluation.confusion, strict=True)
    widths = [
        max(len(name), len(format_cell(max(column)))) + 1
        for name, column in zip(evaluation.classes, columns, strict=True)
    ]
    label_column_width = max(widths)
    return label_column_width + sum(widths) <= stdout_console.width


def _print_confusion_matrix(evaluation: Evaluation) -> None:
    print_heading("Confusion matrix: a row for each true class")
    rows = (
        [name, *(count or "·" for count in counts)]
        for name, counts in zip(evaluation.classes, evaluation.confusion, strict=True)
    )
    print_table(["", *evaluation.classes], rows)
