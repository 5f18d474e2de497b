"""`Ensemble`: several classifiers whose scores are averaged. The manual also says committee."""

from dataclasses import dataclass

import numpy as np

from mnistlm.engine import ForwardResult
from mnistlm.errors import InputError
from mnistlm.imaging import PreprocessConfig
from mnistlm.imaging.pixel_range import UINT8_RANGE
from mnistlm.models.model import Model, require_classifier
from mnistlm.utils.formatting import format_list

MIN_SCORE = 1e-30  # keeps the logarithm finite; squared-error scores can be negative


@dataclass(eq=False)
class Ensemble:
    """Classifiers with the same classes and compatible preprocessing."""

    members: tuple[Model, ...]

    def __post_init__(self) -> None:
        self.classes = self.members[0].classes
        self.preparation = self.members[0].preparation
        fingerprints = {member.dataset_fingerprint for member in self.members}
        self.dataset_fingerprint = fingerprints.pop() if len(fingerprints) == 1 else None
        for position, member in enumerate(self.members, 1):
            self._validate_member(member, position)

    @property
    def nonzero_parameter_count(self) -> int:
        return sum(member.nonzero_parameter_count for member in self.members)

    def predict_scores(self, images: np.ndarray, threads: int) -> np.ndarray:
        """Return the mean of the members' scores [sample, class]."""
        member_scores = [member.predict_scores(images, threads) for member in self.members]
        return np.add.reduce(member_scores) / len(self.members)

    def evaluate(self, images: np.ndarray, labels: np.ndarray, threads: int) -> ForwardResult:
        """As `Model.evaluate`. The loss is always cross-entropy, as the members' may differ."""
        scores = self.predict_scores(images, threads)
        positive_scores = scores.clip(MIN_SCORE)
        label_scores = positive_scores[np.arange(len(labels)), labels]
        losses = -np.log(label_scores / positive_scores.sum(axis=1))
        return ForwardResult(losses, scores.argmax(axis=1), scores)

    def _validate_member(self, member: Model, position: int) -> None:
        require_classifier(member, "A committee")
        if member.classes != self.classes:
            raise InputError(
                f"cannot combine: model {position} has other classes than model 1: "
                f"{format_list(member.classes)}; expected {format_list(self.classes)}"
            )
        expected_format = _get_input_format(self.preparation)
        for key, value in _get_input_format(member.preparation).items():
            if value != expected_format[key]:
                raise InputError(
                    f"cannot combine: preparation.{key} is {value} in model {position} and "
                    f"{expected_format[key]} in model 1"
                )


AnyModel = Model | Ensemble


def require_single_model(model: AnyModel, purpose: str) -> Model:
    """Return `model`, or raise InputError for an ensemble. `purpose` is the message's subject."""
    if isinstance(model, Ensemble):
        raise InputError(
            f"{purpose} takes one net, and this model is a committee of {len(model.members)}"
        )
    return model


def _get_input_format(preparation: PreprocessConfig) -> dict[str, object]:
    """Return the properties that must be equal for models to share preprocessed images."""
    return {
        "size": preparation.size,
        "channels": preparation.channels,
        "kind": preparation.kind,
        "pixel_range": preparation.pixel_range or UINT8_RANGE,
        # With a plain background the polarity is detected per image, so the flag is irrelevant.
        "inverted": preparation.inverted and preparation.max_border_mean is None,
    }
