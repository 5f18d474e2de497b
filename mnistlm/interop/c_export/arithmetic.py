"""The parts of the generated C that differ between a float model and a quantized one."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from mnistlm.interop.c_export.constants import ConstantPool
from mnistlm.interop.c_export.syntax import Statements, format_loop, format_number, format_sum
from mnistlm.models import Model
from mnistlm.models.operations import Operation, lower_node
from mnistlm.models.quantized import QuantizedModel
from mnistlm.models.quantized.layers import COORDINATE_BITS, MAX_ACCUMULATOR, SLANT_BITS
from mnistlm.models.quantized.quant_params import QMAX, get_input_quant_params
from mnistlm.spec import Net, Node
from mnistlm.spec.values import MAX_SLANT, SLANT_DAMPING

FLOAT_ACTIVATIONS = {
    "gelu": "apply_gelu(sum)",
    "leaky-relu": "apply_leaky_relu(sum)",
    "linear": "sum",
    "logistic": "apply_logistic(sum)",
    "relu": "apply_relu(sum)",
    "relu6": "sum > 6 ? 6.0f : apply_relu(sum)",
    "scaled-tanh": "apply_scaled_tanh(sum)",
    "silu": "sum * apply_logistic(sum)",
    "tanh": "apply_tanh(sum)",
}


class Encoding(NamedTuple):
    """How a tensor is stored: an element is a value plus `zero_point`, cast to `c_type`."""

    c_type: str
    zero_point: int = 0


class Arithmetic(ABC):
    """Generates the numeric code of a model. Sums and values have the C type `value_type`."""

    value_type: str
    lowest_value: str  # the initial value of a running maximum
    moment_type: str  # of the image moments that deslanting needs
    summary: str  # a sentence for the files' comments
    score_description: str
    score_scale = 1.0  # the real value of a score of 1
    static_assertions: tuple[str, ...] = ()
    net: Net
    operations: list[Operation]
    input_encoding: Encoding

    @abstractmethod
    def get_encoding(self, node: Node) -> Encoding:
        """Return the encoding of a hidden layer's output."""

    @abstractmethod
    def is_monotonic(self, node: Node) -> bool:
        """Whether a larger sum is known never to give the layer a smaller output."""

    @abstractmethod
    def generate_activation(self, node: Node, constants: ConstantPool) -> Statements:
        """Return the body of a function of `sum` and `channel` that returns the encoded output."""

    @abstractmethod
    def format_input_element(self, pixel: str) -> str:
        """Return the encoded network input for a pixel of 0..255."""

    @abstractmethod
    def generate_score_transform(self) -> Statements:
        """Return statements that convert the last layer's values in `scores`, in place."""

    @abstractmethod
    def format_coordinate(self, index: str) -> str:
        """Return a row or column index in the units of deslanting."""

    @abstractmethod
    def generate_slant(self) -> Statements:
        """Return statements that define `slant` from `covariance` and `variance`."""

    @abstractmethod
    def generate_shear(self) -> Statements:
        """Return statements that define `pixel`, the deslanted image at `row` and `column`."""


class FloatArithmetic(Arithmetic):
    """Computes in float32, and gives the scores that `predict` gives."""

    value_type = "float"
    lowest_value = "-3.4028235e38f"
    moment_type = "float"
    summary = "It computes in float."
    input_encoding = Encoding("float")

    def __init__(self, model: Model) -> None:
        self.net = model.net
        self.operations = [lower_node(model, node) for node in model.net.nodes]
        gives_outputs = self.net.loss.score_type == "outputs"
        self.score_description = "the net's outputs" if gives_outputs else "probabilities"

    def get_encoding(self, node: Node) -> Encoding:
        return Encoding("float")

    def is_monotonic(self, node: Node) -> bool:
        return self.net.get_activation(node) in ("linear", "relu")

    def generate_activation(self, node: Node, constants: ConstantPool) -> Statements:
        return [f"return {FLOAT_ACTIVATIONS[self.net.get_activation(node)]};"]

    def format_input_element(self, pixel: str) -> str:
        low, high = self.net.spec.input.range
        return format_sum((f"(float){pixel}", (high - low) / QMAX), constant=float(low))

    def generate_score_transform(self) -> Statements:
        count = self.net.class_count
        transforms = {
            "logistic": format_loop(
                "i", range(count), lambda i: [f"scores[{i}] = apply_logistic(scores[{i}]);"]
            ),
            "outputs": [],
            "softmax": [f"apply_softmax(scores, {count});"],
        }
        return transforms[self.net.loss.score_type]

    def format_coordinate(self, index: str) -> str:
        return f"(float){index}"

    def generate_slant(self) -> Statements:
        limit = format_number(float(MAX_SLANT))
        return [
            f"float slant = covariance / (variance + {format_number(float(SLANT_DAMPING))});",
            f"slant = slant < -{limit} ? -{limit} : slant > {limit} ? {limit} : slant;",
        ]

    def generate_shear(self) -> Statements:
        return [
            "float source_x = (float)column + slant * ((float)row - center_y);",
            "int32_t left = (int32_t)source_x - (source_x < 0);",
            "float fraction = source_x - (float)left;",
            "float pixel = (float)get_pixel(pixels, row, left) * (1.0f - fraction);",
            "pixel += (float)get_pixel(pixels, row, left + 1) * fraction;",
        ]


class IntegerArithmetic(Arithmetic):
    """Computes exactly the integers that `models.quantized.layers` defines."""

    value_type = "int32_t"
    lowest_value = "(-2147483647 - 1)"
    moment_type = "int64_t"
    static_assertions = ("typedef char right_shift_must_keep_the_sign[(-1 >> 1) == -1 ? 1 : -1];",)

    def __init__(self, model: QuantizedModel) -> None:
        self.net = model.net
        self.operations = [layer.operation for layer in model.layers]
        self._layers = {layer.operation.node.name: layer for layer in model.layers}
        self.summary = (
            f"It computes in integers only, with {model.quant_config.bits}-bit weights and 8-bit "
            "activations."
        )
        self.score_scale = model.layers[-1].output_params.scale
        meaning = {
            "logistic": "the logit of its probability",
            "outputs": "the net's output",
            "softmax": "a logit, and the softmax of the logits gives the probabilities",
        }[self.net.loss.score_type]
        self.score_description = f"integers. A score times the score scale is {meaning}"
        self._input_params = get_input_quant_params(self.net)
        gain, offset = self._input_params.gain, self._input_params.offset
        if gain == 1 and 0 <= -offset <= QMAX:  # the pixel is itself a code
            self.input_encoding = Encoding("uint8_t", -offset)
        elif abs(offset) + QMAX * abs(gain) <= np.iinfo(np.int16).max:
            self.input_encoding = Encoding("int16_t")
        else:
            self.input_encoding = Encoding("int32_t")

    def get_encoding(self, node: Node) -> Encoding:
        return Encoding("uint8_t", self._layers[node.name].output_params.zero_point)

    def is_monotonic(self, node: Node) -> bool:
        table = self._layers[node.name].lookup_table
        return table is None or bool((np.diff(table) >= 0).all())

    def generate_activation(self, node: Node, constants: ConstantPool) -> Statements:
        layer = self._layers[node.name]
        low, high = layer.clip_range
        # The zero point is added before the shift, together with the half that rounds.
        addend = (layer.zero_point << layer.shift) + (1 << layer.shift) // 2
        product_bound = layer.accumulator_bound * int(layer.multipliers.max()) + addend
        product = "sum" if product_bound <= MAX_ACCUMULATOR else "(int64_t)sum"
        if layer.needs_rescaling:
            product += f" * {constants.add('multipliers', layer.multipliers)('channel')}"
        code = format_sum((product, 1), constant=addend)
        if layer.shift:
            code = f"({code}) >> {layer.shift}"
        if product_bound >> layer.shift >= MAX_ACCUMULATOR:
            code = f"clip64({code}, {low}, {high})"
        elif product_bound > MAX_ACCUMULATOR:
            code = f"clip((int32_t)({code}), {low}, {high})"
        else:
            code = f"clip({code}, {low}, {high})"
        if layer.lookup_table is None:
            return [f"return {code};"]
        return [f"return {constants.add('lookup_table', layer.lookup_table)(code)};"]

    def format_input_element(self, pixel: str) -> str:
        offset = self._input_params.offset + self.input_encoding.zero_point
        return format_sum((f"(int32_t){pixel}", self._input_params.gain), constant=offset)

    def generate_score_transform(self) -> Statements:
        return []

    def format_coordinate(self, index: str) -> str:
        return f"{index} * {1 << COORDINATE_BITS}"

    def generate_slant(self) -> Statements:
        damping = round(SLANT_DAMPING * 4**COORDINATE_BITS)
        limit = round(MAX_SLANT * 2**SLANT_BITS)
        ratio = f"covariance * {1 << SLANT_BITS} / (variance + {damping})"
        return [f"int32_t slant = clip64({ratio}, {-limit}, {limit});"]

    def generate_shear(self) -> Statements:
        one = 1 << COORDINATE_BITS
        return [
            f"int32_t shift = (slant * (row * {one} - (int32_t)center_y)) >> {SLANT_BITS};",
            f"int32_t left = column + (shift >> {COORDINATE_BITS});",
            f"int32_t fraction = shift & {one - 1};",
            f"int32_t pixel = get_pixel(pixels, row, left) * ({one} - fraction);",
            "pixel += get_pixel(pixels, row, left + 1) * fraction;",
            f"pixel = (pixel + {one // 2}) >> {COORDINATE_BITS};",
        ]


def get_arithmetic(model: Model) -> Arithmetic:
    """Return the arithmetic in which the model computes its own scores."""
    return IntegerArithmetic(model) if isinstance(model, QuantizedModel) else FloatArithmetic(model)
