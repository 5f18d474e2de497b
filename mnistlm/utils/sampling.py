"""Deterministic samples of a labeled dataset, for measurements that must be quick."""

import numpy as np

MAX_CLASS_COUNT = 20  # so that every class in a small sample has several members


def interleave_classes(class_indices: np.ndarray) -> np.ndarray:
    """Return a fixed shuffle of the indices of `class_indices` [N], in which classes take turns.

    Any prefix of the result is therefore about balanced. Only the `MAX_CLASS_COUNT` largest classes
    are included.
    """
    order = np.random.default_rng(0).permutation(len(class_indices))
    shuffled_classes = class_indices[order]
    ranks = np.full(len(order), -1)
    for class_index in np.argsort(-np.bincount(class_indices), kind="stable")[:MAX_CLASS_COUNT]:
        is_member = shuffled_classes == class_index
        ranks[is_member] = np.arange(is_member.sum())
    is_included = ranks >= 0
    return order[is_included][np.argsort(ranks[is_included], kind="stable")]
