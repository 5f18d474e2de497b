"""Metrics that classification and sequence recognition share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Z_95 = 1.959964  # standard normal quantile of a two-sided 95% interval


class RejectionPoint(NamedTuple):
    """The error rate that remains when the least confident samples are rejected."""

    rejected_fraction: float
    rejected_count: int
    threshold: float  # lowest confidence that is accepted; 0 if nothing is rejected
    error_count: int  # among the accepted samples
    error_rate: float


def compute_wilson_interval(error_count: int, sample_count: int) -> tuple[float, float]:
    """Return the (lower, upper) bounds of Wilson's 95% score interval for an error rate."""
    center = error_count + Z_95**2 / 2
    variance = error_count * (sample_count - error_count) / sample_count
    half_width = Z_95 * (variance + Z_95**2 / 4) ** 0.5
    denominator = sample_count + Z_95**2
    lower = (center - half_width) / denominator
    upper = (center + half_width) / denominator
    return max(lower, 0.0), min(upper, 1.0)


def compute_edit_distance(source: Sequence[object], target: Sequence[object]) -> int:
    """Return the Levenshtein distance: the fewest insertions, deletions and substitutions."""
    if source == target:
        return 0
    row = list(range(len(target) + 1))
    for prefix_length, source_item in enumerate(source, 1):
        previous_row = row
        row = [prefix_length]
        for column, target_item in enumerate(target):
            substitution = previous_row[column] + (source_item != target_item)
            deletion = previous_row[column + 1] + 1
            insertion = row[column] + 1
            row.append(min(substitution, deletion, insertion))
    return row[-1]


def compute_rejection_curve(
    confidences: np.ndarray, error_mask: np.ndarray, fractions: Sequence[float]
) -> list[RejectionPoint]:
    """Return a point for each of `fractions`, except those that round down to no sample.

    Args:
        confidences: float [sample]. The lowest are rejected first.
        error_mask: bool [sample], True where the prediction is wrong.
        fractions: Fractions of the samples to reject, each in [0, 1).
    """
    order = np.argsort(confidences, kind="stable")
    points = []
    for fraction in fractions:
        rejected_count = int(fraction * len(order))
        if fraction and not rejected_count:
            continue
        accepted = order[rejected_count:]
        threshold = float(confidences[accepted[0]]) if rejected_count else 0.0
        error_count = int(error_mask[accepted].sum())
        error_rate = error_count / len(accepted)
        points.append(RejectionPoint(fraction, rejected_count, threshold, error_count, error_rate))
    return points
