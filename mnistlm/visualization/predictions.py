"""The results of `predict`: in the terminal, as JSON, and as CSV."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from mnistlm.datasets import PredictionInputs
from mnistlm.prediction import Prediction
from mnistlm.utils.csv_output import encode_csv, escape_formula
from mnistlm.visualization.console import clear_status_line, escape_control_characters

SHADE_GLYPHS = " ░▒▓█"


class Abstention(Enum):
    """Why a readable image has no label. The values are shown in the terminal and in the CSV."""

    BLANK = "blank"
    LOW_SCORE = "doubtful"
    MULTIPLE_CHARACTERS = "several characters; use mnistlm read"


JSON_FIELDS: dict[Abstention, dict[str, Any]] = {
    Abstention.BLANK: {"blank": True},
    Abstention.LOW_SCORE: {"doubtful": True},
    Abstention.MULTIPLE_CHARACTERS: {"several": True, "hint": Abstention.MULTIPLE_CHARACTERS.value},
}


class PredictionRow(NamedTuple):
    """The result for one input. Exactly one of `label`, `abstention` and `error` is set."""

    source: str
    image_index: int | None = None  # None if the input could not be read
    label: str | None = None
    scores: Sequence[float] = ()
    abstention: Abstention | None = None
    error: str | None = None

    @property
    def problem(self) -> str:
        """The reason why there is no label, or an empty string."""
        return self.abstention.value if self.abstention else self.error or ""


@dataclass(frozen=True)
class PredictionTable:
    """A row for each input, in input order. Rows are generated lazily, since they can be many."""

    inputs: PredictionInputs
    prediction: Prediction

    def __iter__(self) -> Iterator[PredictionRow]:
        start = 0
        failures = zip(self.inputs.problem_positions, self.inputs.problems, strict=True)
        for position, (source, message) in failures:
            yield from self._iterate_image_rows(start, position)
            yield PredictionRow(source, error=message)
            start = position
        yield from self._iterate_image_rows(start, len(self.prediction))

    def _iterate_image_rows(self, start: int, stop: int) -> Iterator[PredictionRow]:
        labels = self.prediction.labels
        scores = self.prediction.scores
        is_blank = self.prediction.blank
        is_doubtful = self.prediction.doubtful[start:stop].tolist()
        for index, has_low_score in enumerate(is_doubtful, start):
            source = self.inputs.sources[index]
            if has_low_score:
                yield PredictionRow(
                    source, index, None, scores[index].tolist(), Abstention.LOW_SCORE
                )
            elif labels[index] is not None:
                yield PredictionRow(source, index, labels[index], scores[index].tolist())
            elif is_blank[index]:
                yield PredictionRow(source, index, abstention=Abstention.BLANK)
            else:
                yield PredictionRow(source, index, abstention=Abstention.MULTIPLE_CHARACTERS)

    def to_json(self) -> list[dict[str, Any]]:
        """Return the value of `predict --json`."""
        entries = []
        for row in self:
            entry = {"source": row.source, "label": row.label, "scores": row.scores}
            if row.abstention:
                entry |= JSON_FIELDS[row.abstention]
            elif row.error is not None:
                entry["error"] = row.error
            entries.append(entry)
        return entries

    def to_csv(self) -> bytes:
        """Return the columns source, label and problem, and a score column for each class."""
        classes = self.prediction.classes
        scores_template = " ".join(["%.6f"] * len(classes))  # faster than formatting each score
        no_scores = [""] * len(classes)

        def format_row(row: PredictionRow) -> list[str]:
            texts = map(escape_formula, (row.source, row.label or "", row.problem))
            scores = (scores_template % tuple(row.scores)).split() if row.scores else no_scores
            return [*texts, *scores]

        headers = ["source", "label", "problem", *(f"score_{name}" for name in classes)]
        return encode_csv(chain([headers], map(format_row, self)))

    def to_kaggle_csv(self) -> bytes:
        """Return the columns ImageId, which counts from 1, and Label."""
        rows = ((number, escape_formula(row.label or "")) for number, row in enumerate(self, 1))
        return encode_csv(chain([("ImageId", "Label")], rows))

    def print_rows(self, top: int, show_images: bool) -> None:
        """Print each readable image's label and `top` best scores, with the low-scoring last."""
        clear_status_line()
        for row in self:
            if row.abstention is not Abstention.LOW_SCORE:
                self._print_row(row, top, show_images)
        if self.prediction.doubtful.any():
            for row in self:
                if row.abstention is Abstention.LOW_SCORE:
                    self._print_row(row, top, show_images)

    def _print_row(self, row: PredictionRow, top: int, show_image: bool) -> None:
        if row.image_index is None:
            return
        line = f"{row.source}: {row.problem or row.label}"
        if row.scores:
            classes = self.prediction.classes
            ranked = sorted(range(len(row.scores)), key=row.scores.__getitem__, reverse=True)
            top_scores = (f"{classes[index]}: {row.scores[index]:.3f}" for index in ranked[:top])
            line += f"  ({', '.join(top_scores)})"
        print(escape_control_characters(line))
        if show_image and row.abstention is not Abstention.BLANK:
            print(format_image_as_text(self.inputs.images[row.image_index]))


def format_image_as_text(image: np.ndarray) -> str:
    """Draw a uint8 image [height, width(, channel)] in a frame, with two pixel rows to a line."""
    grayscale = image.mean(axis=2) if image.ndim == 3 else image
    height, width = grayscale.shape
    padded = np.pad(grayscale, ((0, height % 2), (0, 0))).astype(int)
    row_pair_sums = padded[::2] + padded[1::2]
    shades = row_pair_sums * len(SHADE_GLYPHS) // (2 * 255 + 1)
    lines = ["│" + "".join(SHADE_GLYPHS[shade] for shade in row) + "│" for row in shades]
    return "\n".join([f"┌{'─' * width}┐", *lines, f"└{'─' * width}┘"])
