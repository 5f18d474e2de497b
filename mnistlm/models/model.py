"""`Model`: a network with its trained weights, its class names and its preprocessing."""

import os
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from mnistlm.engine import ForwardResult, InferenceSession, Samples, SlidingWindowSession, Tensors
from mnistlm.errors import InputError
from mnistlm.imaging import PreprocessConfig
from mnistlm.spec import Net


class Rollback(Struct, frozen=True):
    """Training diverged in `epoch`, and restarted from earlier weights at the lower `rate`."""

    epoch: int
    rate: float


@dataclass(eq=False)
class Model:
    """A trained network. Its tensors must not change after its first forward pass.

    `images` are always preprocessed: uint8 [sample, *preparation.shape].
    """

    net: Net
    tensors: Tensors  # float32, by name, in PyTorch's layouts
    classes: tuple[str, ...]
    preparation: PreprocessConfig
    is_pruned: bool = False  # if so, further training keeps its zero weights at zero
    dataset_fingerprint: str | None = None  # of the training set, if it is known
    rollbacks: tuple[Rollback, ...] = ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.net.parameter_count:,} parameters)"

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached sessions, whose compiled programs contain memory addresses."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def members(self) -> tuple["Model", ...]:
        """This model alone, so that it can be treated as an ensemble of one."""
        return (self,)

    @property
    def trainable_masks(self) -> Tensors:
        """For each tensor, a bool mask of the entries that training may change."""
        masks = self.net.masks
        if self.is_pruned:
            for name in filter(is_weight, masks):
                masks[name] = masks[name] & (self.tensors[name] != 0)
        return masks

    @property
    def nonzero_parameter_count(self) -> int:
        return sum(int(np.count_nonzero(tensor)) for tensor in self.tensors.values())

    @property
    def inference_session(self) -> InferenceSession:
        """The compiled forward pass of a classifier, created on first use in each process."""
        session = self.__dict__.get("_inference_session")
        if session is None or session.process_id != os.getpid():
            require_classifier(self, "Classifying an image")
            session = InferenceSession(self.net, self.tensors, self.preparation.size)
            self.__dict__["_inference_session"] = session
        return session

    @property
    def sliding_window_session(self) -> SlidingWindowSession:
        """The compiled forward pass of a CTC model, created on first use in each process."""
        session = self.__dict__.get("_sliding_window_session")
        if session is None or session.process_id != os.getpid():
            session = SlidingWindowSession(self.net, self.tensors)
            self.__dict__["_sliding_window_session"] = session
        return session

    def predict_scores(self, images: np.ndarray, threads: int) -> np.ndarray:
        """Return float32 scores [sample, class]; the highest is the predicted class."""
        if len(images) == 1:
            return self.inference_session.predict_single(images)
        return self.evaluate(images, None, threads).scores

    def evaluate(
        self, images: np.ndarray, labels: np.ndarray | None, threads: int
    ) -> ForwardResult:
        """Return each sample's scores, its prediction and, given class indices, its loss."""
        return self.inference_session.evaluate(Samples.from_arrays(images, labels), threads)


class HasMembers(Protocol):
    """A `Model` or an `Ensemble`."""

    @property
    def members(self) -> tuple[Model, ...]: ...


def is_weight(tensor_name: str) -> bool:
    return tensor_name.endswith(".weight")


def require_classifier(model: HasMembers, purpose: str) -> None:
    """Raise InputError for a CTC model. `purpose` is the subject of the message."""
    if model.members[0].net.is_ctc:
        raise InputError(
            f"{purpose} needs a model of single characters, and this one reads whole lines. It "
            "works with read, evaluate, describe, report, export to ONNX, and train --from."
        )
