"""The arithmetic of CTC decoding.

`scores` are probabilities [frame, class], with the blank as the last class. A path has one class
for each frame, and its text is what is left after repeats are merged and blanks are removed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_PROBABILITY = 1e-30  # replaces a probability that has underflowed, before a logarithm


class CtcToken(NamedTuple):
    """One character of a path."""

    class_index: int
    start_frame: int
    stop_frame: int  # exclusive
    score: float  # its highest probability in those frames


def collapse_path(path: np.ndarray, scores: np.ndarray) -> list[CtcToken]:
    """Merge the repeats of `path`, int [frame], and remove its blanks."""
    blank_index = scores.shape[1] - 1
    path_scores = scores[np.arange(len(path)), path].tolist()
    tokens: list[CtcToken] = []
    previous_index = blank_index
    for frame, (class_index, score) in enumerate(zip(path.tolist(), path_scores, strict=True)):
        if class_index == previous_index != blank_index:
            token = tokens[-1]
            tokens[-1] = CtcToken(
                class_index, token.start_frame, frame + 1, max(token.score, score)
            )
        elif class_index != blank_index:
            tokens.append(CtcToken(class_index, frame, frame + 1, score))
        previous_index = class_index
    return tokens


def compute_text_probability(class_indices: Sequence[int], scores: np.ndarray) -> float:
    """Return the total probability of the paths with this text, by CTC's forward algorithm.

    Nothing is rescaled, so a text whose probability underflows float64 gets 0.
    """
    states = np.full(2 * len(class_indices) + 1, scores.shape[1] - 1)
    states[1::2] = class_indices
    can_skip_blank = np.zeros(len(states))
    can_skip_blank[3::2] = states[3::2] != states[1:-2:2]
    padded_alpha = np.zeros(len(states) + 2)  # with two states before the first
    alpha = padded_alpha[2:]
    one_state_back = padded_alpha[1:-1]
    two_states_back = padded_alpha[:-2]
    alpha[0] = 1
    for frame_scores in scores:
        incoming = alpha + one_state_back + can_skip_blank * two_states_back
        np.multiply(incoming, frame_scores[states], out=alpha)
    return min(float(padded_alpha[-2:].sum()), 1.0)


def compute_mean_probability(
    class_indices: Sequence[int],
    variant_scores: Sequence[np.ndarray],
    ignored_classes: Sequence[int],
) -> float:
    """Return a text's mean probability over variants of an image. Ignored classes are blanks."""
    if ignored_classes:
        class_indices = [index for index in class_indices if index not in ignored_classes]
        variant_scores = [_merge_into_blank(scores, ignored_classes) for scores in variant_scores]
    total = sum(compute_text_probability(class_indices, scores) for scores in variant_scores)
    return total / len(variant_scores)


def _merge_into_blank(scores: np.ndarray, class_indices: Sequence[int]) -> np.ndarray:
    merged = scores.copy()
    merged[:, -1] += scores[:, class_indices].sum(axis=1)
    merged[:, class_indices] = 0
    return merged
