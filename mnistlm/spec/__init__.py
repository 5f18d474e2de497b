"""Spec files and presets, parsed into a validated, immutable `Net`. Independent of the engine."""

from mnistlm.spec.layers import Node, get_layer_handler
from mnistlm.spec.layers.base import INPUT
from mnistlm.spec.loader import (
    PRESETS,
    LoadedSpec,
    Settings,
    SpecSource,
    apply_settings,
    is_preset,
    load_net,
    load_spec,
    validate_net,
)
from mnistlm.spec.network import Net, build_net
from mnistlm.spec.schema import Spec
from mnistlm.spec.values import Padding, Shape

__all__ = [
    "INPUT",
    "PRESETS",
    "LoadedSpec",
    "Net",
    "Node",
    "Padding",
    "Settings",
    "Shape",
    "Spec",
    "SpecSource",
    "apply_settings",
    "build_net",
    "get_layer_handler",
    "is_preset",
    "load_net",
    "load_spec",
    "validate_net",
]
