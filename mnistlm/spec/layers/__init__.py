"""The layer types of a spec, with their shape inference. Each is registered in `LAYER_TYPES`."""

from collections.abc import Mapping
from typing import TypeVar

from mnistlm.spec.layers.base import Layer, Node
from mnistlm.spec.layers.elementwise import Add, Concat, Dropout, Multiply
from mnistlm.spec.layers.linear import Connections, Conv, Dense, Rbf
from mnistlm.spec.layers.pooling import AveragePool, GlobalAveragePool, MaxPool, Subsample

Handler = TypeVar("Handler")

# Keyed by a layer's `type` in a spec.
LAYER_TYPES: dict[str, type[Layer]] = {
    str(layer_class.__struct_config__.tag): layer_class
    for layer_class in (
        Add,
        AveragePool,
        Concat,
        Connections,
        Conv,
        Dense,
        Dropout,
        GlobalAveragePool,
        MaxPool,
        Multiply,
        Rbf,
        Subsample,
    )
}


def get_layer_handler(handlers: Mapping[str, Handler], node: Node) -> Handler:
    """Look up `node` in a backend's dispatch table, which needs an entry for every layer type."""
    if node.layer_type not in handlers:
        raise NotImplementedError(f"no handler for layer type '{node.layer_type}'")
    return handlers[node.layer_type]


__all__ = ["LAYER_TYPES", "Layer", "Node", "get_layer_handler"]
