"""Assigns the modules of a PyTorch state dict to the layers of a spec.

A state dict has names, shapes and sometimes an order, but no graph. A module is assigned only
where these leave one possibility; otherwise the user must give `--map`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mnistlm.engine import Tensors
from mnistlm.errors import InputError, format_suggestion
from mnistlm.spec import Net, Node
from mnistlm.utils.formatting import (
    common_prefix_length,
    format_list,
    format_shape,
    natural_sort_key,
)

PARAMETER_NAMES = {"weight", "bias"}
STATISTIC_NAMES = {"running_mean", "running_var"}
CHAIN_SEPARATOR = "+"  # between a module and the batch normalization after it
DIGIT_RUN = re.compile(r"[0-9]+")


@dataclass(frozen=True, eq=False)
class Module:
    """The tensors that share a prefix in a state dict."""

    name: str
    tensors: Tensors  # by the last component of their keys
    position: int | None = None  # in the order of registration, if the state dict has kept it

    @property
    def is_batch_norm(self) -> bool:
        return self.tensors.keys() >= STATISTIC_NAMES

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape, or (channels,) for batch normalization."""
        return self.tensors["running_mean" if self.is_batch_norm else "weight"].shape

    @property
    def parent_name(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def local_name(self) -> str:
        return self.name.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.name} ({format_shape(self.shape)})"


# By layer name: the layer's module, then any batch normalization that is folded into it.
ModuleChains = dict[str, list[Module]]


def match_modules(net: Net, state: Tensors, overrides: Mapping[str, str]) -> ModuleChains:
    """Assign every module to a layer. `overrides` maps layers to "conv" or "conv+norm"."""
    modules = _group_modules(state)
    nodes = {node.name: node for node in net.nodes if node.tensor_shapes}
    chains = {layer: _parse_chain(layer, text, nodes, modules) for layer, text in overrides.items()}
    unmatched_nodes = [node for node in nodes.values() if node.name not in chains]
    candidates = _get_unassigned_modules(modules, chains)
    chains |= _match_by_name(unmatched_nodes, candidates) or _match_by_shape(
        unmatched_nodes, candidates
    )
    for module in _get_unassigned_modules(modules, chains):
        if not module.is_batch_norm:
            raise InputError(f"the spec has no layer for the weights of {module}")
        chains[_find_preceding_layer(net, module, chains)].append(module)
    for layer, chain in chains.items():
        _validate_chain(nodes[layer], chain)
    return {layer: chains[layer] for layer in nodes}


def fold_chains(net: Net, chains: ModuleChains, epsilon: float) -> Tensors:
    """Return the network's tensors, with each batch normalization folded into its layer."""
    tensors = {}
    for layer, chain in chains.items():
        first = chain[0]
        if first.is_batch_norm:  # a layer of its own: a gain and a bias for each channel
            weight, bias = np.ones(first.shape), np.zeros(first.shape)
        else:
            weight = first.tensors["weight"]
            bias = first.tensors.get("bias", np.zeros(first.shape[0]))
        for norm in (module.tensors for module in chain if module.is_batch_norm):
            with np.errstate(all="ignore"):  # the caller rejects values that are not finite
                gain = norm.get("weight", 1) / np.sqrt(norm["running_var"].astype(float) + epsilon)
            weight = (weight.T * gain).T
            bias = (bias - norm["running_mean"]) * gain + norm.get("bias", 0)
        if f"{layer}.bias" not in net.nodes_by_name[layer].tensor_shapes and bias.any():
            raise InputError(f"layer {layer} has no bias, so it cannot take that of {first}")
        tensors[f"{layer}.weight"] = np.ascontiguousarray(weight, np.float32)
        tensors[f"{layer}.bias"] = bias.astype(np.float32)
    return tensors


def format_chain(chain: list[Module]) -> str:
    """Return the chain as `--map` takes it."""
    return CHAIN_SEPARATOR.join(module.name for module in chain)


def _group_modules(state: Tensors) -> dict[str, Module]:
    """Return the modules by name, in natural order ("2" before "10")."""
    groups: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in state.items():
        module_name, _, tensor_name = key.rpartition(".")
        groups[module_name][tensor_name] = tensor
    # PyTorch registers a weight before its bias, so a state dict in sorted order was reordered.
    is_ordered = list(state) != sorted(state) and all(
        next(iter(tensors)) != "bias" for tensors in groups.values()
    )
    modules = [
        Module(name, tensors, position if is_ordered else None)
        for position, (name, tensors) in enumerate(groups.items())
    ]
    modules.sort(key=lambda module: natural_sort_key(module.name))
    for module in modules:
        _validate_module(module)
    return {module.name: module for module in modules}


def _validate_module(module: Module) -> None:
    """Reject any tensor that a convolution, linear layer or batch normalization would not have."""
    allowed_names = PARAMETER_NAMES | STATISTIC_NAMES if module.is_batch_norm else PARAMETER_NAMES
    has_shape = module.is_batch_norm or np.ndim(module.tensors.get("weight", 0)) > 0
    for name, tensor in module.tensors.items():
        has_valid_shape = has_shape and (name == "weight" or tensor.shape == module.shape[:1])
        if name not in allowed_names or not has_valid_shape:
            key = f"{module.name}.{name}".lstrip(".")
            raise InputError(
                f"{key} is not a weight or bias of a convolution, a linear layer or a batch "
                "normalization, so no layer of a spec can take it"
            )


def _get_weight_shape(node: Node) -> tuple[int, ...]:
    return node.tensor_shapes[f"{node.name}.weight"]


def _get_unassigned_modules(modules: dict[str, Module], chains: ModuleChains) -> list[Module]:
    assigned = {module for chain in chains.values() for module in chain}
    return [module for module in modules.values() if module not in assigned]


def _parse_chain(
    layer: str, text: str, nodes: dict[str, Node], modules: dict[str, Module]
) -> list[Module]:
    """Resolve one `--map LAYER=TEXT` entry."""
    if layer not in nodes:
        raise InputError(f"no layer '{layer}' has weights. {format_suggestion(layer, nodes)}")
    chain = []
    for name in text.split(CHAIN_SEPARATOR):
        if name not in modules:
            suggestion = format_suggestion(name, modules)
            raise InputError(f"the state dict has no module '{name}'. {suggestion}")
        chain.append(modules[name])
    return chain


def _match_by_name(nodes: list[Node], candidates: list[Module]) -> ModuleChains:
    """Match every node to the module of its name, or else none.

    A spec numbers unnamed layers differently from PyTorch, so one equal name is no evidence.
    """
    paths = [module.name.split(".") for module in candidates]
    wrapper_depth = common_prefix_length([path[:-1] for path in paths])  # DataParallel's "module."
    by_name = {
        ".".join(path[wrapper_depth:]): module
        for path, module in zip(paths, candidates, strict=True)
    }
    chains = {}
    for node in nodes:
        module = by_name.get(node.name)
        if module is None or module.shape != _get_weight_shape(node):
            return {}
        chains[node.name] = [module]
    return chains


def _match_by_shape(nodes: list[Node], candidates: list[Module]) -> ModuleChains:
    """Match modules of equal shape in numeric order, if their names differ only in numbers."""
    chains: ModuleChains = {}
    for shape in dict.fromkeys(map(_get_weight_shape, nodes)):
        layers = [node.name for node in nodes if _get_weight_shape(node) == shape]
        modules = [module for module in candidates if module.shape == shape]
        if len(modules) < len(layers):
            raise InputError(
                f"layer {format_list(layers)}: expected {len(layers)} modules with weights of "
                f"{format_shape(shape)}, got {len(modules)}. The modules are: "
                f"{format_list(candidates)}."
            )
        name_patterns = {DIGIT_RUN.sub("0", module.name) for module in modules}
        if len(modules) > len(layers) or len(name_patterns) > 1:
            raise InputError(
                f"{format_list([module.name for module in modules])} all have the shape of "
                f"{format_list(layers)}. If the spec is correct, assign them with --map, as in "
                f"--map {layers[0]}={modules[0].name}."
            )
        chains |= {layer: [module] for layer, module in zip(layers, modules, strict=True)}
    return chains


def _find_preceding_layer(net: Net, norm: Module, chains: ModuleChains) -> str:
    """Return the layer whose output `norm` normalizes, before any activation or pooling."""
    candidates = {
        layer: chain[0]
        for layer, chain in chains.items()
        if len(chain) == 1 and not chain[0].is_batch_norm and chain[0].shape[:1] == norm.shape
    }
    if _is_preactivation(norm, chains):
        # A shortcut would read the unnormalized output, so the layer must have no other consumer.
        layers = [
            layer
            for layer, module in candidates.items()
            if _is_registered_directly_before(module, norm) and len(net.consumers[layer]) == 1
        ]
    else:
        layers = [layer for layer, module in candidates.items() if _is_named_after(norm, module)]
    if len(layers) == 1:
        return layers[0]
    sentences = [f"cannot tell which layer the batch normalization {norm.name} follows."]
    if candidates:
        examples = " or ".join(
            f"--map {layer}={format_chain([module, norm])}" for layer, module in candidates.items()
        )
        sentences.append(f"If it directly follows one, specify which: {examples}.")
    sentences.append(
        "If an activation, a pool or a shortcut comes first, give it a layer of its own in the "
        'spec: { type = "subsample", kernel = 1, activation = "linear" }, with the activation '
        "that follows it."
    )
    raise InputError(" ".join(sentences))


def _is_named_after(norm: Module, module: Module) -> bool:
    """Whether `norm` is next in an nn.Sequential, or has the same number, as bn2 and conv2 do."""
    if norm.parent_name != module.parent_name:
        return False
    if norm.local_name.isdecimal() and module.local_name.isdecimal():
        return int(norm.local_name) == int(module.local_name) + 1
    if norm.local_name.isdecimal() or module.local_name.isdecimal():
        return False
    return DIGIT_RUN.findall(norm.local_name) == DIGIT_RUN.findall(module.local_name)


def _is_preactivation(norm: Module, chains: ModuleChains) -> bool:
    """Whether `norm` was registered before the module that it is named after."""
    if norm.position is None:
        return False
    return any(
        _is_named_after(norm, module) and norm.position < (module.position or 0)
        for module, *_ in chains.values()
        if not module.is_batch_norm
    )


def _is_registered_directly_before(module: Module, norm: Module) -> bool:
    is_adjacent = module.position is not None and norm.position == module.position + 1
    return is_adjacent and module.parent_name == norm.parent_name


def _validate_chain(node: Node, chain: list[Module]) -> None:
    first, *norms = chain
    expected_shape = _get_weight_shape(node)
    if first.shape != expected_shape:
        raise InputError(
            f"layer {node.name}: expected weights of {format_shape(expected_shape)}, got {first}"
        )
    for norm in norms:
        if not norm.is_batch_norm or norm.shape != first.shape[:1]:
            raise InputError(f"{norm} is not a batch normalization of the outputs of {first}")
