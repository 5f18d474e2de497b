"""Builds a model from a PyTorch state dict and a spec of its layers."""

from collections.abc import Mapping

import numpy as np

from mnistlm.engine import Tensors
from mnistlm.errors import InputError
from mnistlm.interop import import_diagnostics as notes
from mnistlm.interop.import_options import NORMALIZATION_LAYER, ImportOptions, ImportResult
from mnistlm.interop.module_matching import fold_chains, format_chain, match_modules
from mnistlm.interop.state_dict import apply_pruning_masks
from mnistlm.spec import Net, apply_settings
from mnistlm.spec.loader import spec_to_dict
from mnistlm.spec.network import INPUT_NAME
from mnistlm.spec.validation import parse_spec
from mnistlm.utils.diagnostics import Diagnostic

DEFAULT_EPSILON = 1e-5  # PyTorch's, for batch normalization; a state dict does not record it


def import_state_dict(
    state: Tensors,
    net: Net,
    options: ImportOptions,
    modules: Mapping[str, str],
    epsilon: float | None,
) -> ImportResult:
    """Return the model of `net` with these weights. `modules` overrides matches, by layer name."""
    epsilon = DEFAULT_EPSILON if epsilon is None else epsilon
    masked_state = apply_pruning_masks(state)
    chains = match_modules(net, masked_state, modules)
    assignments = {layer: format_chain(chain) for layer, chain in chains.items()}
    diagnostics: list[Diagnostic] = [notes.ModulesMatched(assignments)]
    if any(module.is_batch_norm for chain in chains.values() for module in chain):
        diagnostics.append(notes.BatchNormFolded(epsilon))
    tensors = fold_chains(net, chains, epsilon)

    scaling = options.get_input_scaling(net.channels)
    if scaling is None:
        diagnostics.append(notes.InputRangeAssumed(net.spec.input.range))
    else:
        net, normalization_tensors = _apply_input_scaling(net, *scaling)
        tensors |= normalization_tensors
        if normalization_tensors:
            diagnostics.append(notes.NormalizationLayerAdded(NORMALIZATION_LAYER))
    result = options.create_model(net, tensors, net.input_size, diagnostics)
    result.model.is_pruned = masked_state.keys() != state.keys()
    return result


def _apply_input_scaling(net: Net, scale: np.ndarray, shift: np.ndarray) -> tuple[Net, Tensors]:
    """Return a network that scales and shifts pixels in 0..1, and any tensors that this adds.

    Equal values for all channels become `input.range`; others need a frozen first layer.
    """
    if net.spec.input.range != (0, 1):
        raise InputError(
            "--mean, --std and --input-range cannot be combined with "
            f"input.range = {list(net.spec.input.range)}"
        )
    if np.ptp(shift) == 0 and np.ptp(scale) == 0:
        input_range = [shift.item(0), (shift + scale).item(0)]
        return apply_settings(net, {"input.range": input_range}), {}
    tensors = {
        f"{NORMALIZATION_LAYER}.weight": scale.astype(np.float32),
        f"{NORMALIZATION_LAYER}.bias": shift.astype(np.float32),
    }
    return _prepend_normalization_layer(net), tensors


def _prepend_normalization_layer(net: Net) -> Net:
    """Insert a frozen layer with a gain and a bias per channel between the input and the rest."""

    def redirect_input(name: str) -> str:
        is_network_input = name == INPUT_NAME and name not in net.nodes_by_name
        return NORMALIZATION_LAYER if is_network_input else name

    spec = spec_to_dict(net.spec)
    for layer in spec["layers"]:
        if "input" in layer:
            layer["input"] = redirect_input(layer["input"])
        if "inputs" in layer:
            layer["inputs"] = list(map(redirect_input, layer["inputs"]))
    normalization_layer = {
        "name": NORMALIZATION_LAYER,
        "type": "subsample",
        "kernel": 1,
        "activation": "linear",
        "frozen": True,
    }
    spec["layers"].insert(0, normalization_layer)
    return net.with_spec(parse_spec(spec))
