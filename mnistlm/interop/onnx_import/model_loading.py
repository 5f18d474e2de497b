"""Gets a self-contained ONNX model from a file and its external data, or from a PyTorch module."""

import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper

from mnistlm.errors import InputError, require_extra

MAX_MODEL_BYTES = 1 << 30  # of a file, together with its external data
MODULE_OPSET_VERSION = 17


def read_onnx_file(path: Path) -> onnx.ModelProto:
    """Parse a file, and load its external data, which must be inside the file's directory."""
    if not path.is_file():
        raise InputError("there is no such file")
    byte_count = path.stat().st_size
    _validate_byte_count(byte_count)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise InputError("it is truncated, or is not an ONNX file") from None
    tensors = list(filter(external_data_helper.uses_external_data, _find_tensors(model)))
    directory = path.parent.resolve()
    try:
        byte_count += sum(_count_external_bytes(tensor, directory) for tensor in tensors)
        _validate_byte_count(byte_count)
        for tensor in tensors:
            external_data_helper.load_external_data_for_tensor(tensor, str(directory))
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    except (ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot load its external data: {error}") from None
    _expand_erfc(model.graph)
    return model


def export_module(module: Any, example_input: Any) -> onnx.ModelProto:
    """Trace a `torch.nn.Module` in evaluation mode. Each submodule's mode is then restored."""
    with require_extra("torch"):
        import torch

    if not isinstance(module, torch.nn.Module):
        raise InputError(f"example_input requires a torch.nn.Module, got {type(module).__name__}")
    training_flags = [(submodule, submodule.training) for submodule in module.modules()]
    buffer: Any = io.BytesIO()
    try:
        module.eval()
        with warnings.catch_warnings(action="ignore"):  # they are about the exporter's options
            arguments = (torch.as_tensor(example_input),)
            # The default exporter would need the package onnxscript too.
            torch.onnx.export(
                module, arguments, buffer, opset_version=MODULE_OPSET_VERSION, dynamo=False
            )
    except (RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"PyTorch cannot export it for example_input: {reason}") from error
    finally:
        for submodule, is_training in training_flags:
            submodule.training = is_training
    return onnx.load_model_from_string(buffer.getvalue())


def _expand_erfc(graph: onnx.GraphProto) -> None:
    """Write Erfc as 1 − Erf. ONNX has no such operator, but tf2onnx emits it for Keras's GELU."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type != "Erfc" or len(node.output) != 1:
            continue
        output = node.output[0]
        node.op_type = "Erf"
        node.output[0] = f"{output}/erf"
        one = onnx.numpy_helper.from_array(np.array(1, np.float32))
        constant = onnx.helper.make_node("Constant", [], [f"{output}/one"], value=one)
        difference = onnx.helper.make_node("Sub", [*constant.output, *node.output], [output])
        graph.node.insert(index + 1, difference)
        graph.node.insert(index + 1, constant)


def _validate_byte_count(byte_count: int) -> None:
    if byte_count > MAX_MODEL_BYTES:
        raise InputError(f"the limit is {MAX_MODEL_BYTES >> 30} GB, got {byte_count:,} bytes")


def _find_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yield the tensors at any depth: initializers, attributes, and those of subgraphs."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _find_tensors(child)


def _count_external_bytes(tensor: onnx.TensorProto, directory: Path) -> int:
    """Return the size of a tensor's external data, after validating its location."""
    entry = external_data_helper.ExternalDataInfo(tensor)
    path = (directory / entry.location).resolve()
    if not path.is_relative_to(directory):
        raise InputError(f"it must be inside the model's directory, got {entry.location!r}")
    if not path.is_file():
        raise InputError(f"there is no file {entry.location!r} beside the model")
    return entry.length or max(path.stat().st_size - (entry.offset or 0), 0)
