"""`QuantizedModel`: a model that predicts with its integer network."""

import os
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np

from mnistlm.engine import ForwardResult, IntegerSession, Samples, Tensors
from mnistlm.models.model import Model
from mnistlm.models.quantized.layers import (
    IntegerLayer,
    build_integer_layers,
    compute_output_scales,
)
from mnistlm.models.quantized.lowering import get_omitted_input_offset, lower_integer_network
from mnistlm.models.quantized.quant_params import QuantParams
from mnistlm.spec import INPUT, Net, Node

Bits = Literal[8, 4, 2]


class QuantConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The `rounding` entry in the header of a quantized model's file."""

    bits: Bits  # per weight
    layer_params: dict[str, QuantParams] = msgspec.field(name="grids")  # of the pre-activations


@dataclass(eq=False)
class QuantizedModel(Model):
    """A classifier with integer weights and activations.

    Its `tensors` are the dequantized weights, so analysis and training treat it as a float model.
    Only its scores and losses come from the integer network.
    """

    quant_config: QuantConfig = field(kw_only=True)
    scales: Tensors = field(kw_only=True)  # of the weights, by layer name: [channel], or [1]

    @classmethod
    def from_model(
        cls, model: Model, quant_config: QuantConfig, scales: Tensors
    ) -> "QuantizedModel":
        """Wrap a model whose weights are already multiples of `scales`.

        Raise InputError if an accumulator could overflow.
        """
        quantized = cls(**_get_model_fields(model), quant_config=quant_config, scales=scales)
        quantized.layers  # noqa: B018 - building the layers checks for overflow
        return quantized

    @cached_property
    def layers(self) -> list[IntegerLayer]:
        """The integer constants of each node."""
        return build_integer_layers(self, self.quant_config.layer_params, self.scales)

    @property
    def integer_session(self) -> IntegerSession:
        """The compiled integer network, created on first use in each process."""
        session = self.__dict__.get("_integer_session")
        if session is None or session.process_id != os.getpid():
            spec = lower_integer_network(self.net, self.layers)
            session = IntegerSession(spec, self.preparation.size)
            self.__dict__["_integer_session"] = session
        return session

    def predict_integer_scores(self, images: np.ndarray, threads: int) -> np.ndarray:
        """Return int32 [sample, class], exactly as the exported C code does."""
        return self.integer_session.evaluate(Samples.from_arrays(images), threads).outputs

    def predict_scores(self, images: np.ndarray, threads: int) -> np.ndarray:
        if len(images) == 1:
            return self.integer_session.predict_single(images)
        return self.integer_session.evaluate(Samples.from_arrays(images), threads).scores

    def evaluate(
        self, images: np.ndarray, labels: np.ndarray | None, threads: int
    ) -> ForwardResult:
        net = self.net
        result = self.integer_session.evaluate(Samples.from_arrays(images), threads)
        losses = np.zeros(len(images))
        if labels is not None:
            outputs = self._dequantize_outputs(result.outputs, result.rbf_inputs)
            is_label = labels[:, None] == np.arange(net.class_count)
            losses = LOSSES[net.loss.name](net, outputs, is_label)
        return ForwardResult(losses, result.outputs.argmax(axis=1), result.scores)

    def _dequantize_outputs(self, codes: np.ndarray, rbf_inputs: np.ndarray) -> np.ndarray:
        """Return float64 [sample, class]. For an rbf layer, those are negated squared distances."""
        outputs = codes.astype(float) * self.layers[-1].output_params.scale
        output_node = self.net.nodes[-1]
        if output_node.codes is not None:
            # The integer layer computes only 2·x·code; subtract |x|² + |code|².
            output_scales = compute_output_scales(self.net, self.quant_config.layer_params)
            input_scale = output_scales[output_node.inputs[0]]
            if INPUT in output_node.inputs:
                rbf_inputs = rbf_inputs + get_omitted_input_offset(self.net)
            squared_norms = np.square(rbf_inputs * input_scale).sum(axis=1)
            outputs -= (squared_norms + output_node.codes.shape[1])[:, None]
        return outputs


def dequantize_model(model: Model) -> Model:
    """Return a model with the same weights that computes in float32."""
    return Model(**_get_model_fields(model)) if isinstance(model, QuantizedModel) else model


def has_quantized_weights(node: Node) -> bool:
    """Return whether the node's weights get `bits` bits. The few subsampling gains get more."""
    return bool(node.tensor_shapes) and not node.layer.is_channelwise


def _get_model_fields(model: Model) -> dict[str, Any]:
    return {model_field.name: getattr(model, model_field.name) for model_field in fields(Model)}


def _compute_logsumexp(outputs: np.ndarray) -> np.ndarray:
    maxima = outputs.max(axis=1)
    return maxima + np.log(np.exp(outputs - maxima[:, None]).sum(axis=1))


def _compute_binary_cross_entropy(
    net: Net, outputs: np.ndarray, is_label: np.ndarray
) -> np.ndarray:
    return np.logaddexp(0, np.where(is_label, -outputs, outputs)).sum(axis=1)


def _compute_cross_entropy(net: Net, outputs: np.ndarray, is_label: np.ndarray) -> np.ndarray:
    return _compute_logsumexp(outputs) - outputs[is_label]


def _compute_distance_loss(net: Net, outputs: np.ndarray, is_label: np.ndarray) -> np.ndarray:
    return -outputs[is_label]


def _compute_map_loss(net: Net, outputs: np.ndarray, is_label: np.ndarray) -> np.ndarray:
    return np.logaddexp(_compute_logsumexp(outputs), -net.spec.rubbish) - outputs[is_label]


def _compute_squared_error(net: Net, outputs: np.ndarray, is_label: np.ndarray) -> np.ndarray:
    other_target, label_target = net.targets
    return np.square(outputs - np.where(is_label, label_target, other_target)).sum(axis=1) / 2


# By loss name: from outputs [sample, class] and one-hot bool labels to losses [sample].
LOSSES = {
    "binary-cross-entropy": _compute_binary_cross_entropy,
    "cross-entropy": _compute_cross_entropy,
    "distance": _compute_distance_loss,
    "map": _compute_map_loss,
    "squared-error": _compute_squared_error,
}
