"""Splits of text lines, with their transcriptions encoded as the engine takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np

from mnistlm.datasets.splits import ClassificationSplit

END_OF_LABEL = -1  # follows a transcription, and again the classes that the loss ignores


@dataclass(repr=False)
class TextLineSplit(ClassificationSplit):
    """Text lines: `images` is uint8 [N, H, W] at one width; for `labels`, see `encode_texts`.

    Attributes:
        full_width_images: Each line at its own width, as uint8 [H, width].
        replay_characters: Single characters, from which lines are synthesized to mix in.
    """

    full_width_images: list[np.ndarray] = field(default_factory=list)
    replay_characters: ClassificationSplit | None = None

    def take(self, rows: np.ndarray) -> Self:
        """Return a copy of the lines at the integer indices `rows`."""
        full_width_images = [self.full_width_images[row] for row in rows]
        return replace(super().take(rows), full_width_images=full_width_images)

    @property
    def strata(self) -> np.ndarray:
        """All lines are in one stratum."""
        return np.zeros(len(self.labels), int)

    @property
    def class_indices(self) -> np.ndarray:
        """The class index of every character in the split."""
        return self.labels[np.logical_and.accumulate(self.labels != END_OF_LABEL, axis=1)]

    @property
    def texts(self) -> list[list[int]]:
        """The class indices of each line's transcription."""
        return [row[: row.index(END_OF_LABEL)] for row in self.labels.tolist()]

    @property
    def ignored_classes(self) -> list[int]:
        """The classes that the images may show although no transcription has them."""
        row = self.labels[0].tolist()
        return [index for index in row[row.index(END_OF_LABEL) :] if index != END_OF_LABEL]


def encode_texts(
    texts: Sequence[str], classes: Sequence[str], ignored_classes: Sequence[str], max_length: int
) -> np.ndarray:
    """Return int32 [line, position]: each text, END_OF_LABEL, the ignored classes, then padding.

    The padding is END_OF_LABEL too. No text is longer than `max_length`.
    """
    index_by_class = {name: index for index, name in enumerate(classes)}
    suffix = [END_OF_LABEL, *(index_by_class[name] for name in ignored_classes)]
    labels = np.full((len(texts), max_length + len(suffix) + 1), END_OF_LABEL, np.int32)
    for row, text in zip(labels, texts, strict=True):
        row[: len(text) + len(suffix)] = [*(index_by_class[name] for name in text), *suffix]
    return labels


def count_ctc_steps(text: Sequence[object]) -> int:
    """Return the fewest time steps for `text`: one per character, and a blank between repeats."""
    return len(text) + sum(first == second for first, second in pairwise(text))
