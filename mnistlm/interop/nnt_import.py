"""Reads the .nnt file of the C# ports of O'Neill's program, following its stored indices."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mnistlm.datasets.splits import MNIST_FINGERPRINT
from mnistlm.errors import InputError
from mnistlm.imaging import MNIST_CONFIG
from mnistlm.models.model import Model
from mnistlm.models.serialization import MODEL_FILE
from mnistlm.spec import build_net, load_net
from mnistlm.spec.loader import spec_to_dict
from mnistlm.spec.validation import parse_spec
from mnistlm.spec.values import MAX_UNITS
from mnistlm.spec.wiring import MAX_FILE_BYTES, Wiring

OLE_SIGNATURE = bytes.fromhex("d0cf11e0a1b11ae1")
INPUT_SIDE = 29  # pixels
INPUT_RANGE = [255 / 128 - 1, -1.0]  # a pixel p becomes (255 − p)/128 − 1
MAX_LAYER_COUNT = 200
INT32_BYTES = 4
FLOAT64_BYTES = 8


class NntLayer(NamedTuple):
    """A layer as the file stores it."""

    unit_count: int
    links: np.ndarray  # int32 [link, (unit, source, weight index)]; source −1 is the bias
    weights: np.ndarray  # float64 [weight], of which some may be unused


class NntParser:
    """Reads the little-endian fields of an .nnt file in sequence."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.offset = 0

    def read_bytes(self, size: int) -> bytes:
        """Return the next `size` bytes."""
        start = self.offset
        self.offset += size
        if self.offset > len(self.content):
            raise InputError(
                f"the file ends too early: {size:,} bytes are needed at offset {start:,}"
            )
        return self.content[start : self.offset]

    def read_count(self, item_name: str, min_item_bytes: int, limit: int = 1 << 31) -> int:
        """Read a number of items, and check that the rest of the file can hold them."""
        start = self.offset
        (count,) = struct.unpack("<i", self.read_bytes(INT32_BYTES))
        max_count = min((len(self.content) - self.offset) // min_item_bytes, limit)
        if not 0 <= count <= max_count:
            raise InputError(
                f"byte {start} gives {count:,} {item_name}, where 0 to {max_count:,} would fit; "
                "the file is truncated, corrupt or of another format"
            )
        return count

    def skip_label(self) -> None:
        """Skip a length-prefixed string."""
        self.read_bytes(self.read_count("bytes in a label", 1))

    def read_layer(self) -> NntLayer:
        """Read a layer's units, then its weights."""
        pair_bytes = 2 * INT32_BYTES
        self.skip_label()
        unit_count = self.read_count("units", pair_bytes, MAX_UNITS)
        weight_count = self.read_count("weights", INT32_BYTES + FLOAT64_BYTES)
        link_chunks, weight_chunks = [], []
        for _ in range(unit_count):
            self.skip_label()
            link_count = self.read_count("connections", pair_bytes)
            link_chunks.append(self.read_bytes(pair_bytes * link_count))
        for _ in range(weight_count):
            self.skip_label()
            weight_chunks.append(self.read_bytes(FLOAT64_BYTES))
        pairs = np.frombuffer(b"".join(link_chunks), "<i4").reshape(-1, 2)
        fan_ins = [len(chunk) // pair_bytes for chunk in link_chunks]
        links = np.column_stack([np.repeat(np.arange(unit_count), fan_ins), pairs])
        weights = np.frombuffer(b"".join(weight_chunks), "<f8")
        return NntLayer(unit_count, links.astype(np.int32), weights)


def read_nnt(path: Path) -> Model:
    """Return the file's network as a model of `connections` layers, with `oneill`'s recipe."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MB")
        return _build_model(_parse_layers(path.read_bytes()))
    except (InputError, OSError) as error:
        raise InputError(f"cannot import {path}: {error}") from None


def _parse_layers(content: bytes) -> list[NntLayer]:
    """Return the layers after the input layer."""
    if content.startswith(OLE_SIGNATURE):
        raise InputError(
            "it is an OLE container, as the C++ original writes; only the C# ports' files are read"
        )
    parser = NntParser(content)
    parser.read_bytes(FLOAT64_BYTES)  # the learning rate
    layer_count = parser.read_count("layers", 3 * INT32_BYTES, MAX_LAYER_COUNT)
    layers = [parser.read_layer() for _ in range(layer_count)]
    if layer_count < 2:
        raise InputError(f"expected an input layer and at least one more, got {layer_count} layers")
    if layers[0].unit_count != INPUT_SIDE**2:
        raise InputError(f"expected {INPUT_SIDE}×{INPUT_SIDE} inputs, got {layers[0].unit_count}")
    return layers[1:]


def _build_model(layers: list[NntLayer]) -> Model:
    wirings, tensors, layer_specs = {}, {}, []
    for number, layer in enumerate(layers, 1):
        name = f"L{number}"
        wirings[name] = Wiring(layer.links)
        tensors[f"{name}.weight"] = _extract_used_weights(name, layer)
        shape = [layer.unit_count, 1, 1]
        layer_specs.append(
            {"name": name, "type": "connections", "file": MODEL_FILE, "shape": shape}
        )
    spec = spec_to_dict(load_net("oneill", {"distort.severity": 0}).spec)
    spec["input"] = {"size": INPUT_SIDE, "range": INPUT_RANGE}
    spec["layers"] = layer_specs
    net = build_net(parse_spec(spec), lambda layer: wirings[str(layer.name)])
    classes = tuple(map(str, range(net.class_count)))
    return Model(net, tensors, classes, MNIST_CONFIG, dataset_fingerprint=MNIST_FINGERPRINT)


def _extract_used_weights(layer_name: str, layer: NntLayer) -> np.ndarray:
    """Return the weights up to the last one in use, with the unused ones set to zero."""
    weight_indices = layer.links[:, 2].astype(np.uint32)
    is_out_of_range = weight_indices >= len(layer.weights)
    if is_out_of_range.any():
        link = is_out_of_range.argmax()
        raise InputError(
            f"layer {layer_name}, unit {layer.links[link, 0]}: expected a weight index under "
            f"{len(layer.weights):,}, got {weight_indices[link]:,}"
        )
    is_used = np.bincount(weight_indices) > 0
    weights = np.where(is_used, layer.weights[: len(is_used)], 0)
    if not (np.abs(weights) < np.finfo(np.float32).max).all():
        raise InputError(f"layer {layer_name} has a weight that is NaN or infinite")
    return weights.astype(np.float32)
