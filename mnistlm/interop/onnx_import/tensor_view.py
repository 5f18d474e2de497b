"""The values of an ONNX graph during import, and a node together with its operands."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from mnistlm.errors import InputError
from mnistlm.interop.onnx_import.operations import Operation
from mnistlm.spec import Shape


@dataclass(frozen=True, eq=False)
class TensorView:
    """An ONNX tensor that depends on the image, for a batch of one sample.

    `indices` has the tensor's shape. Each entry is the index of that element in the flattened
    (channel, row, column) output of `source`.
    """

    source: Operation
    indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape

    def with_source(self, source: Operation) -> "TensorView":
        """Return the same layout of another operation with an equal shape."""
        return TensorView(source, self.indices)


Value = TensorView | np.ndarray


@dataclass(frozen=True)
class NodeCall:
    """An ONNX node and the values of its inputs. An omitted optional input is None."""

    node: onnx.NodeProto
    operands: list[Value | None]
    opset_version: int

    def get_attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def require_attribute(self, name: str, supported_value: Any) -> None:
        """Raise InputError if the attribute is present with another value."""
        value = self.get_attribute(name, supported_value)
        if value != supported_value:
            raise InputError(f"attribute {name} must be {supported_value!r}, got {value!r}")

    def get_view(self, index: int = 0) -> TensorView:
        operand = self.operands[index]
        if not isinstance(operand, TensorView):
            raise InputError(f"input {index} must depend on the image, got a constant")
        return operand

    def get_constant(self, index: int, default: Any = None, attribute: str = "") -> Any:
        """Return a constant input, or else the `attribute` that held it in older operator sets."""
        operand = self.operands[index] if index < len(self.operands) else None
        if isinstance(operand, TensorView):
            raise InputError(f"input {index} must be a constant, but it depends on the image")
        return self.get_attribute(attribute, default) if operand is None else operand


def make_indices(shape: Shape) -> np.ndarray:
    """Return the flat index of each element, as int32 [channel, row, column]."""
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def make_layout_error(view: TensorView, requirement: str) -> InputError:
    """Return the error for a tensor that was reshaped or sliced in a way that no layer reads."""
    return InputError(
        f"{requirement}, got a tensor of shape {list(view.shape)} that was made from "
        f"[channel, row, column] = {list(view.source.shape)}"
    )
