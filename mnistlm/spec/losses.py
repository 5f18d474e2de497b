"""The losses: the output layer that each requires, and how it converts outputs to scores."""

from dataclasses import dataclass
from typing import Literal

from mnistlm.errors import InputError
from mnistlm.spec.layers import Node
from mnistlm.utils.formatting import format_shape

LossName = Literal[
    "cross-entropy", "squared-error", "binary-cross-entropy", "distance", "map", "ctc"
]
# "outputs" is the identity, and "columns" is a softmax over the channels of each column.
ScoreType = Literal["softmax", "logistic", "outputs", "columns"]


@dataclass(frozen=True)
class Loss:
    """The properties of a loss that do not depend on the engine."""

    name: LossName
    score_type: ScoreType
    requires_rbf: bool = False
    has_logits: bool = True  # adding a constant to an output multiplies its class's odds

    def get_output_activation(self, output_node: Node) -> str:
        """Return the last layer's activation, or "linear" if the loss fuses it for stability."""
        return "linear" if self.score_type == "logistic" else output_node.activation

    def validate_output_layer(self, node: Node) -> None:
        """Raise InputError if this loss cannot be applied to the outputs of `node`."""
        is_rbf = node.codes is not None
        if self.requires_rbf and not is_rbf:
            raise InputError(
                f"layer {node.name}: loss '{self.name}' requires an rbf output layer, "
                f"got a {node.layer_type} layer"
            )
        if is_rbf and not self.requires_rbf:
            raise InputError(
                f"layer {node.name}: an rbf output layer requires loss 'distance' or 'map', "
                f"got '{self.name}'"
            )
        is_one_row_convolution = node.connection_table is not None and node.shape[1] == 1
        if self.score_type == "columns" and not is_one_row_convolution:
            raise InputError(
                f"layer {node.name}: loss 'ctc' requires a last convolution whose output is one "
                f"row high, got a {node.layer_type} layer of shape {format_shape(node.shape)}"
            )
        if self.score_type == "logistic" and node.activation not in ("logistic", "linear"):
            raise InputError(
                f"layer {node.name}: loss '{self.name}' requires a logistic or linear output, "
                f"got activation '{node.activation}'"
            )


LOSSES: dict[str, Loss] = {
    loss.name: loss
    for loss in (
        Loss("cross-entropy", "softmax"),
        Loss("squared-error", "outputs", has_logits=False),
        Loss("binary-cross-entropy", "logistic"),
        Loss("distance", "softmax", requires_rbf=True, has_logits=False),
        Loss("map", "softmax", requires_rbf=True),
        Loss("ctc", "columns", has_logits=False),
    )
}
