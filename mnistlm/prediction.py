"""The result of classifying images."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from mnistlm.datasets.labels import format_class_name, get_class_key
from mnistlm.errors import InputError
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_count

NO_CLASS = -1  # the class index of an image that gets no label
ALL_FALSE = np.zeros(1, bool)  # a mask that broadcasts to any number of images
MAX_REPR_LABELS = 12  # more than this are abbreviated


class MultipleCharactersFound(Diagnostic, frozen=True):
    """An image for `predict` seems to hold a number or a word."""

    def format_message(self) -> str:
        return "An image holds several characters, and gets no label. Use 'read' for those."


class BlankImagesEvaluated(Diagnostic, frozen=True):
    """`evaluate` scored blank images, to which `predict` gives no label."""

    image_count: int

    def format_message(self) -> str:
        return (
            f"The data has {format_count(self.image_count, 'blank image')}, and the model has no "
            "class for those. They count by their highest score; 'predict' gives them no label."
        )


class Label(str):
    """A class name. Comparing it with a number raises TypeError, instead of giving False."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Number):
            raise TypeError(
                f"the label {self!r} is a string, so it never equals the number {other}. Use "
                "prediction.matches(y), or np.array(prediction.labels, int)."
            )
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else not is_equal

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickle as a plain `str`, which can be loaded without mnistlm."""
        return str, (str(self),)


class LabelList(list[str | None]):
    """A list that converts to a NumPy array of objects, so that its items stay `Label`s."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(list(self), dtype or object)

    def __reduce__(self) -> tuple[type, tuple[list[str | None]]]:
        """Pickle as a plain `list`, which can be loaded without mnistlm."""
        return list, (list(self),)


class Prediction:
    """The scores and labels of N images.

    An image that is `blank`, holds `several` characters or is `doubtful` has the label None and
    the index -1. Its row of `scores` is still the model's output.

    Attributes:
        scores: float32 [N, classes]. The predicted class has the highest score.
        classes: The class names, in the order of the columns of `scores`.
        notes: Messages that say how the images were preprocessed.
    """

    __slots__ = ("_blank", "_doubtful", "_several", "classes", "notes", "scores")

    def __init__(
        self,
        scores: np.ndarray,
        classes: tuple[str, ...],
        blank: np.ndarray = ALL_FALSE,
        several: np.ndarray = ALL_FALSE,
        notes: Sequence[str] = (),
        doubtful: np.ndarray = ALL_FALSE,
    ) -> None:
        self.scores = scores
        self.classes = classes
        self.notes = notes
        self._blank = blank
        self._several = several
        self._doubtful = doubtful

    @property
    def blank(self) -> np.ndarray:
        """bool [N]: the uniform images, unless the model has a class for those."""
        return np.broadcast_to(self._blank, len(self))

    @property
    def several(self) -> np.ndarray:
        """bool [N]: the images that seem to hold several characters. Use `read` for those."""
        return np.broadcast_to(self._several, len(self))

    @property
    def doubtful(self) -> np.ndarray:
        """bool [N]: the images that `with_min_score` rejected."""
        return np.broadcast_to(self._doubtful, len(self))

    @property
    def indices(self) -> np.ndarray:
        """int [N]: each image's index into `classes`, or -1."""
        is_unlabeled = self._blank | self._several | self._doubtful
        return np.where(is_unlabeled, NO_CLASS, self.scores.argmax(axis=1))

    @property
    def labels(self) -> list[str | None]:
        """Each image's class name, or None. Comparing a name with a number raises TypeError."""
        indices = self.indices.tolist()
        labels_by_index = {index: Label(self.classes[index]) for index in set(indices) - {NO_CLASS}}
        return LabelList(map(labels_by_index.get, indices))

    def matches(self, labels: Any) -> np.ndarray:
        """Return bool [N]: whether each prediction equals its true label, a number or a string."""
        labels = np.asarray(labels)
        if labels.shape != (len(self),):
            raise InputError(f"labels must have the shape ({len(self)},), got {labels.shape}")
        indices_by_key = {get_class_key(name): index for index, name in enumerate(self.classes)}
        keys = [get_class_key(format_class_name(label)) for label in labels.tolist()]
        true_indices = [indices_by_key.get(key, NO_CLASS) for key in keys]
        predicted_indices = self.indices
        return (predicted_indices == true_indices) & (predicted_indices != NO_CLASS)

    def with_min_score(self, score: float) -> "Prediction":
        """Return a copy in which an image whose highest score is below `score` is `doubtful`."""
        if not 0 <= score <= 1:
            raise InputError(f"the minimum score must be from 0 to 1, got {score}")
        doubtful = (self.scores.max(axis=1) < score) & ~(self._blank | self._several)
        return Prediction(
            self.scores, self.classes, self._blank, self._several, self.notes, doubtful
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        labels = np.array(self.labels, object)
        text = np.array2string(labels, separator=", ", threshold=MAX_REPR_LABELS)
        return f"Prediction(labels={text})"
