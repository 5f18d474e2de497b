"""Converts a model to a PyTorch module.

BackPACK selects its rules by a module's exact class, and curvlinops' KFAC expects the standard
output shapes. So a layer is made of unmodified `torch.nn` modules wherever those can express it.
"""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.func import functional_call
from torch.nn import functional

from mnistlm.engine import Tensors
from mnistlm.spec import INPUT, Net, Node, get_layer_handler
from mnistlm.spec.network import INPUT_NAME
from mnistlm.spec.values import LEAKY_RELU_SLOPE, MAX_SLANT, SLANT_DAMPING, TANH_GAIN, TANH_SLOPE

MAIN_ROLE = ""  # of the module that has a layer's name and parameters; others are LAYER:ROLE
FLAT_INPUT_TYPES = ("connections", "dense", "rbf")  # these take [N, input]
FLAT_OUTPUT_TYPES = ("dense", "rbf")
ANY_RANK_TYPES = ("add", "concat", "dropout", "multiply")  # flat if all their inputs are

Modules = dict[str, nn.Module]  # by role, in the order in which they are applied


class _Call(NamedTuple):
    """One call of a child module. Each result is stored under the name of its module."""

    name: str
    inputs: tuple[str, ...]


class TorchNet(nn.Sequential):
    """Maps images [N, channel, height, width], floats in 0..1 or uint8, to logits [N, class].

    Its parameters have the names and shapes of the model's tensors. A weight whose entry in
    `masks` is False has no effect, and so gets no gradient.

    It is a `Sequential` because BackPACK accepts no other container. Its children are in the order
    of execution, but may branch.
    """

    def __init__(self, net: Net, tensors: Tensors, masks: Tensors | None = None) -> None:
        super().__init__()
        self.net = net
        self._add_child(INPUT_NAME, "transform", InputTransform(net))
        self._calls: list[_Call] = []
        self._masked_layers: set[str] = set()
        results = {INPUT: INPUT}  # by layer name: the module that gives its output
        flat_layers: set[str] = set()  # whose output is [N, unit]
        for node in net.nodes:
            has_flat_inputs = flat_layers.issuperset(node.inputs)
            keeps_flat = node.layer_type in ANY_RANK_TYPES and has_flat_inputs
            inputs = [results[name] for name in node.inputs]
            if node.layer_type in FLAT_INPUT_TYPES:
                if not has_flat_inputs:
                    inputs = [self._add_call(node, "flatten", nn.Flatten(), inputs)]
            elif not keeps_flat:
                for index, name in enumerate(node.inputs):
                    if name in flat_layers:
                        unflatten = nn.Unflatten(1, node.input_shapes[index])
                        inputs[index] = self._add_call(
                            node, "unflatten", unflatten, [inputs[index]]
                        )
            if keeps_flat or node.layer_type in FLAT_OUTPUT_TYPES:
                flat_layers.add(node.name)
            results[node.name] = self._add_layer(node, inputs, masks or node.masks)
        output_node = net.nodes[-1]
        if output_node.name not in flat_layers:
            self._add_call(output_node, "logits", nn.Flatten(), [results[output_node.name]])
        self.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()})

    def forward(self, images: Tensor) -> Tensor:
        """Pad, deslant and scale the images as the engine does, then apply the layers."""
        return self.forward_layers(_call_untraced(self[0], images))

    def forward_layers(self, x: Tensor) -> Tensor:
        """Apply the layers to a tensor that has the network's input size and range."""
        results = {INPUT: x}
        modules = dict(self.named_children())
        for name, input_names in self._calls:
            inputs = [results[input_name] for input_name in input_names]
            if name in self._masked_layers:
                x = _call_masked(modules[name], *inputs)
            else:
                x = modules[name](*inputs)
            results[name] = x
        return x

    def _add_layer(self, node: Node, inputs: list[str], masks: Tensors) -> str:
        """Add the layer's modules and its activation. Return the name of the last."""
        modules = get_layer_handler(LAYERS, node)(node)
        layer = modules[MAIN_ROLE]
        layer.requires_grad_(not node.frozen)
        if node.tensor_shapes:
            mask = masks[f"{node.name}.weight"]
            _register_constant(layer, "mask", None if mask.all() else mask.copy())
            if not mask.all():
                self._masked_layers.add(node.name)
        activation = self.net.get_activation(node)
        if activation != "linear":
            modules["activation"] = ACTIVATIONS[activation]()
        for role, module in modules.items():
            inputs = [self._add_call(node, role, module, inputs)]
        return inputs[0]

    def _add_call(self, node: Node, role: str, module: nn.Module, inputs: list[str]) -> str:
        name = self._add_child(node.name, role, module)
        self._calls.append(_Call(name, tuple(inputs)))
        return name

    def _add_child(self, layer_name: str, role: str, module: nn.Module) -> str:
        """Register `module`, and return its name."""
        name = layer_name
        if role != MAIN_ROLE:
            name += f":{role}"
            while name in self._modules or name in self.net.nodes_by_name:
                name += "_"
        self._modules[name] = module  # add_module refuses names such as "train"
        return name


@fx.wrap
def _call_untraced(module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Call a module whose branches `torch.fx`, and so BackPACK's converter, cannot trace."""
    return module(x)


@fx.wrap
def _call_masked(layer: nn.Module, x: Tensor) -> Tensor:
    """Call a layer with `weight * mask` in place of its weight."""
    masked_weight = layer.weight * layer.mask  # type: ignore[operator]
    return functional_call(layer, {"weight": masked_weight}, x, tie_weights=False)


class InputTransform(nn.Module):
    """Centers images in the network's input size, deslants them, and maps them to `input.range`."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> Tensor:
        net = self.net
        if images.ndim == 3:
            images = images[:, None]
        height, width = images.shape[2:]
        net.validate_image_size((height, width))
        top, left = net.get_image_offset((height, width))
        bottom = net.input_size[0] - height - top
        right = net.input_size[1] - width - left
        x = images if images.is_floating_point() else images / 255
        x = functional.pad(x, (left, right, top, bottom))
        if net.spec.input.deslant:
            x = _deslant(x)
        low, high = net.spec.input.range
        return low + (high - low) * x


def _deslant(x: Tensor) -> Tensor:
    """Shear each image: a row shifts by the slant times its distance from the centroid."""
    height, width = x.shape[2:]
    rows = torch.arange(height).to(x)[:, None]
    columns = torch.arange(width).to(x)
    mass = x / x.sum((2, 3), keepdim=True).clamp(min=1 / 255)

    def compute_weighted_mean(values: Tensor) -> Tensor:
        return (mass * values).sum((2, 3), keepdim=True)

    dy = rows - compute_weighted_mean(rows)
    dx = columns - compute_weighted_mean(columns)
    slant = compute_weighted_mean(dy * dx) / (compute_weighted_mean(dy * dy) + SLANT_DAMPING)
    source_x = (slant.clamp(-MAX_SLANT, MAX_SLANT) * dy + columns + 1).clamp(0, width + 1)
    padded = functional.pad(x, (1, 2))
    left_x = source_x.floor().long()
    return padded.gather(3, left_x).lerp(padded.gather(3, left_x + 1), source_x - left_x)


def _register_constant(module: nn.Module, name: str, values: np.ndarray | None) -> None:
    """Add a buffer that follows the module to a device, but is not in its state dict."""
    module.register_buffer(name, None if values is None else torch.tensor(values), persistent=False)


class UntiedConv2d(nn.Conv2d):
    """A convolution whose `bias` is [channel, row, column]."""

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight, None) + self.bias  # type: ignore[operator]


class Subsample(nn.Module):
    """LeNet's subsampling: sum pooling, then a gain and a bias for each channel."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.sum_pool = nn.AvgPool2d(node.kernel, node.stride, divisor_override=1)
        self.weight = nn.Parameter(torch.zeros(node.shape[0]))
        self.bias = nn.Parameter(torch.zeros(node.shape[0]))

    def forward(self, x: Tensor) -> Tensor:
        return self.sum_pool(x) * self.weight[:, None, None] + self.bias[:, None, None]


class SparseLinear(nn.Module):
    """A `connections` layer: a list of (unit, source, weight index) links."""

    links: Tensor

    def __init__(self, node: Node) -> None:
        super().__init__()
        assert node.wiring
        self.output_shape = node.shape
        self.weight = nn.Parameter(torch.zeros(node.wiring.weight_count))
        _register_constant(self, "links", node.wiring.links.T.astype(np.int64))

    def forward(self, x: Tensor) -> Tensor:
        units, sources, weight_indices = self.links
        inputs = functional.pad(x, (0, 1), value=1)  # source -1 is the bias
        terms = inputs[:, sources] * self.weight[weight_indices]
        output = x.new_zeros(x.size(0), prod(self.output_shape)).index_add(1, units, terms)
        return output.view(-1, *self.output_shape)


class Rbf(nn.Module):
    """The negative squared distance to each class's fixed code."""

    codes: Tensor

    def __init__(self, node: Node) -> None:
        super().__init__()
        _register_constant(self, "codes", np.asarray(node.codes, np.float32))

    def forward(self, x: Tensor) -> Tensor:
        return -(x[:, None] - self.codes).square().sum(2)


class Add(nn.Module):
    """The elementwise sum of its inputs."""

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        return sum(others, first)


class Concat(nn.Module):
    """The channels of its inputs, in order."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)


class Multiply(nn.Module):
    """The elementwise product of two inputs, with broadcasting."""

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second


class Scale(nn.Module):
    """Multiplies by constant factors [row, column]."""

    factors: Tensor

    def __init__(self, factors: np.ndarray) -> None:
        super().__init__()
        _register_constant(self, "factors", factors.astype(np.float32))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors


class ScaledTanh(nn.Module):
    """LeCun's 1.7159 · tanh(2x / 3)."""

    def __init__(self) -> None:
        super().__init__()
        self.tanh = nn.Tanh()

    def forward(self, x: Tensor) -> Tensor:
        return TANH_GAIN * self.tanh(TANH_SLOPE * x)


def _make_padding(node: Node, value: float) -> nn.Module:
    top, left, bottom, right = node.padding
    sides = left, right, top, bottom
    return nn.ConstantPad2d(sides, value) if value else nn.ZeroPad2d(sides)


def _make_conv(node: Node) -> Modules:
    needs_padding_module = bool(node.padding_value) or not node.padding.is_symmetric
    conv_class = UntiedConv2d if node.has_untied_bias else nn.Conv2d
    conv = conv_class(
        node.input_shape[0],
        node.shape[0],
        node.kernel,
        node.stride,
        padding=0 if needs_padding_module else node.padding[:2],
        dilation=node.dilation,
        groups=node.groups,
        bias=node.has_bias,
    )
    if node.has_untied_bias:
        conv.bias = nn.Parameter(torch.zeros(node.shape))
    if needs_padding_module:
        return {"pad": _make_padding(node, node.padding_value), MAIN_ROLE: conv}
    return {MAIN_ROLE: conv}


def _make_dense(node: Node) -> Modules:
    return {MAIN_ROLE: nn.Linear(prod(node.input_shape), node.shape[0], node.has_bias)}


def _has_native_pool_padding(node: Node) -> bool:
    """PyTorch's pools pad symmetrically, by at most half the kernel."""
    sides = zip(node.padding[:2], node.kernel, strict=True)
    return node.padding.is_symmetric and all(2 * padding <= kernel for padding, kernel in sides)


def _make_max_pool(node: Node) -> Modules:
    if _has_native_pool_padding(node):
        return {MAIN_ROLE: nn.MaxPool2d(node.kernel, node.stride, node.padding[:2])}
    return {"pad": _make_padding(node, -inf), MAIN_ROLE: nn.MaxPool2d(node.kernel, node.stride)}


def _make_average_pool(node: Node) -> Modules:
    if _has_native_pool_padding(node):
        includes_padding = node.count_include_pad or not any(node.padding)
        pool = nn.AvgPool2d(
            node.kernel, node.stride, node.padding[:2], count_include_pad=includes_padding
        )
        return {MAIN_ROLE: pool}
    modules = {"pad": _make_padding(node, 0), MAIN_ROLE: nn.AvgPool2d(node.kernel, node.stride)}
    if not node.count_include_pad:
        modules["scale"] = Scale(prod(node.kernel) / node.get_window_counts())
    return modules


LAYERS: dict[str, Callable[[Node], Modules]] = {
    "add": lambda node: {MAIN_ROLE: Add()},
    "average-pool": _make_average_pool,
    "concat": lambda node: {MAIN_ROLE: Concat()},
    "connections": lambda node: {MAIN_ROLE: SparseLinear(node)},
    "conv": _make_conv,
    "dense": _make_dense,
    "dropout": lambda node: {MAIN_ROLE: nn.Dropout(node.layer.rate)},
    "global-average-pool": _make_average_pool,
    "max-pool": _make_max_pool,
    "multiply": lambda node: {MAIN_ROLE: Multiply()},
    "rbf": lambda node: {MAIN_ROLE: Rbf(node)},
    "subsample": lambda node: {MAIN_ROLE: Subsample(node)},
}
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "leaky-relu": partial(nn.LeakyReLU, LEAKY_RELU_SLOPE),
    "linear": nn.Identity,
    "logistic": nn.Sigmoid,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "scaled-tanh": ScaledTanh,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}
