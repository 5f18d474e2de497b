"""The last ops of a forward pass: from the network's features to scores, loss and gradient.

The features are the last layer's outputs, with two exceptions: for an rbf layer they are its
inputs, and for binary cross-entropy they are the logits.
"""

from math import prod

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES, FLOAT64_BYTES
from mnistlm.engine.compiler.ir import SampleRows, Tensor
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import SAMPLE_RECORDS, STEP_COEFFICIENTS, BufferRef
from mnistlm.spec import Net


class LossHead:
    """Writes each sample's loss and prediction to its result row, and its scores to `scores`."""

    def __init__(self, builder: PlanBuilder, net: Net, features: Tensor) -> None:
        builder.layer_name = "loss"
        self.builder = builder
        self.net = net
        self._feature_shape = features.shape
        self._features = builder.emit_tensor_to_rows(features)
        score_count = prod(net.nodes[-1].shape)
        self.scores = builder.allocate_rows("scores", score_count)
        self._output_gradients = builder.allocate_rows("gradients", score_count)

    def emit_forward(self, label_smoothing: float, logit_offsets: np.ndarray | None) -> None:
        """Emit the loss. `logit_offsets` [class] is added to the outputs first."""
        raise NotImplementedError

    def emit_backward(self) -> Tensor:
        """Return the gradient of the loss with respect to the features."""
        return self.builder.emit_rows_to_tensor("dx", self._output_gradients, self._feature_shape)

    def _get_row_arguments(self, outputs: SampleRows) -> tuple[BufferRef | int, ...]:
        """Return the arguments with which every loss kernel starts."""
        return (
            outputs.ref,
            self.scores.ref,
            self._output_gradients.ref,
            self.scores.pitch,
            SAMPLE_RECORDS,
            self.builder.block.sample_count,
        )


class ClassificationHead(LossHead):
    """For one output for each class."""

    def emit_forward(self, label_smoothing: float, logit_offsets: np.ndarray | None) -> None:
        net = self.net
        outputs = self._emit_outputs()
        targets = net.targets if net.loss.score_type == "outputs" else (0, 1)
        if logit_offsets is None:
            logit_offsets = np.zeros(net.class_count)
        self.builder.emit(
            "compute_loss",
            *self._get_row_arguments(outputs),
            net.class_count,
            abi.LOSSES.index(net.loss.name),
            np.array([label_smoothing, *targets, net.spec.rubbish, *logit_offsets], float),
            STEP_COEFFICIENTS,
        )

    def _emit_outputs(self) -> SampleRows:
        return self._features


class RbfHead(ClassificationHead):
    """Its outputs are the negated squared distances from the features to each class's code."""

    def __init__(self, builder: PlanBuilder, net: Net, features: Tensor) -> None:
        super().__init__(builder, net, features)
        codes = net.nodes[-1].codes
        assert codes is not None
        padding = self._features.pitch // FLOAT32_BYTES - codes.shape[1]
        self._codes = builder.add_constant(np.pad(codes, ((0, 0), (0, padding))))

    def _emit_outputs(self) -> SampleRows:
        outputs = self.builder.allocate_rows("distances", self.net.class_count)
        self.builder.emit("rbf_forward", *self._get_rbf_arguments(outputs))
        return outputs

    def emit_backward(self) -> Tensor:
        gradients = self.builder.allocate_rows("gradients", self._features.width)
        arguments = self._get_rbf_arguments(self._output_gradients)
        self.builder.emit("rbf_backward", *arguments, gradients.ref)
        return self.builder.emit_rows_to_tensor("dx", gradients, self._feature_shape)

    def _get_rbf_arguments(self, class_rows: SampleRows) -> tuple[BufferRef | int, ...]:
        """`class_rows` holds the outputs or their gradients."""
        return (
            self._features.ref,
            class_rows.ref,
            self._codes,
            self._features.pitch,
            class_rows.pitch,
            self.builder.block.sample_count,
            self.net.class_count,
        )


class CtcHead(LossHead):
    """For features [class and then blank, frame]. It takes no `logit_offsets`."""

    def emit_forward(self, label_smoothing: float, logit_offsets: np.ndarray | None) -> None:
        channel_count, _, frame_count = self._feature_shape
        max_state_count = 2 * frame_count + 1  # of a label with blanks inserted
        workspace_bytes = FLOAT64_BYTES * (self.scores.width + (frame_count + 1) * max_state_count)
        self.builder.emit(
            "ctc_loss",
            *self._get_row_arguments(self._features),
            channel_count,
            frame_count,
            np.array([label_smoothing], float),
            STEP_COEFFICIENTS,
            self.builder.allocate("workspace", workspace_bytes, abi.SPACE_SCRATCH, zeroed=False),
        )


LOSS_HEADS: dict[str, type[LossHead]] = {
    "cross-entropy": ClassificationHead,
    "squared-error": ClassificationHead,
    "binary-cross-entropy": ClassificationHead,
    "distance": RbfHead,
    "map": RbfHead,
    "ctc": CtcHead,
}


def emit_loss_head(
    builder: PlanBuilder,
    net: Net,
    features: Tensor,
    label_smoothing: float = 0.0,
    logit_offsets: np.ndarray | None = None,
) -> LossHead:
    """Emit the forward pass of the head for `net.loss`, and return the head."""
    head = LOSS_HEADS[net.loss.name](builder, net, features)
    head.emit_forward(label_smoothing, logit_offsets)
    return head
