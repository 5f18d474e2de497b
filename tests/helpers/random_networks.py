"""Seeded random nets, with weights and data, for comparing the engine with the reference."""

from dataclasses import dataclass

import numpy as np
from helpers.reference import ACTIVATIONS, END_OF_LIST, ReferenceNetwork

from mnistlm.datasets import ClassificationSplit
from mnistlm.engine import Samples
from mnistlm.imaging import PreprocessConfig
from mnistlm.models import Model
from mnistlm.spec import Net, build_net
from mnistlm.spec.layers import LAYER_TYPES
from mnistlm.spec.validation import parse_spec
from mnistlm.spec.wiring import Wiring
from mnistlm.training.loop import fit

SEPARATELY_INSERTED_TYPES = {"add", "concat", "multiply", "rbf"}
# A repeated type is drawn more often.
HIDDEN_LAYER_TYPES = ["conv"] * 5 + ["max-pool"]
HIDDEN_LAYER_TYPES += sorted(set(LAYER_TYPES) - SEPARATELY_INSERTED_TYPES - {"conv"})
LOSSES = ["cross-entropy", "squared-error", "binary-cross-entropy", "distance", "map"]


@dataclass
class Problem:
    """A net, its weights, and labeled images to run it on."""

    net: Net
    tensors: dict
    images: np.ndarray
    labels: np.ndarray

    @property
    def reference(self):
        return ReferenceNetwork(self.net, self.tensors)

    @property
    def image_size(self):
        return self.images.shape[1:3]

    @property
    def samples(self):
        return Samples.from_arrays(self.images, self.labels)


def make_net(values, wirings=None):
    """Build a net from a spec's dictionary. `wirings` maps layer names to connection lists."""
    return build_net(parse_spec(values), lambda layer: wirings[layer.name])


def make_random_layer(rng, layer_type, input_shape, name, wirings):
    """Return a layer's spec. A "connections" layer adds its connection list to `wirings`."""

    def draw_pair(low, high):
        return [int(rng.integers(low, min(side, high) + 1)) for side in input_shape[1:]]

    layer = {"name": name, "type": layer_type}
    if layer_type == "dropout":
        return layer | {"rate": 0.3}
    if layer_type == "global-average-pool":
        return layer
    if "pool" not in layer_type:
        layer["activation"] = str(rng.choice(list(ACTIVATIONS)))
    if layer_type == "dense":
        return layer | {"units": int(rng.integers(2, 22))}
    if layer_type == "connections":
        link_count = int(rng.integers(30, 200))
        units = rng.integers(0, 24, link_count)
        sources = rng.integers(-1, np.prod(input_shape), link_count)
        weights = rng.integers(0, 40, link_count)
        wirings[name] = Wiring(np.stack([units, sources, weights], axis=1).astype(np.int32))
        return layer | {"file": "wiring.txt", "shape": [2, 3, 4]}
    layer["kernel"] = draw_pair(1, 5 if layer_type == "conv" else 3)
    layer["stride"] = draw_pair(1, 3)
    if layer_type == "conv":
        layer["maps"] = int(rng.choice([1, 2, 3, 5, 9, 18]))
        layer["padding"] = draw_pair(0, 2)
        if rng.random() < 0.6:
            layer["connect"] = {"fan_in": int(rng.integers(1, input_shape[0] + 1)), "seed": 1}
    return layer


def make_shape_preserving_layer(rng, shape, name):
    layer_type = "conv" if rng.random() < 0.75 else str(rng.choice(["dropout", "max-pool"]))
    layer = make_random_layer(rng, layer_type, shape, name, wirings=None)
    if layer_type == "conv":
        padding = int(rng.integers(0, 3))
        layer |= {"maps": shape[0], "kernel": 2 * padding + 1, "padding": padding, "stride": 1}
    elif layer_type == "max-pool":
        layer |= {"kernel": 1, "stride": 1}
    return layer


def make_residual_block(rng, input_name, shape, name):
    """Return the layers of some parallel branches, followed by the layer `name` that adds them."""
    layers = []
    branch_outputs = [input_name] * int(rng.integers(0, 3))  # identity shortcuts
    while len(branch_outputs) < 2 or not layers or rng.random() < 0.2:
        previous_name = input_name
        for _ in range(rng.integers(1, 3)):
            layer = make_shape_preserving_layer(rng, shape, f"{name}-{len(layers)}")
            layers.append(layer | {"input": previous_name})
            previous_name = layer["name"]
        branch_outputs.insert(rng.integers(len(branch_outputs) + 1), previous_name)
    activation = str(rng.choice(["relu", "linear", *ACTIVATIONS]))
    add = {"name": name, "type": "add", "inputs": branch_outputs, "activation": activation}
    return [*layers, add]


def draw_layer_options(rng, layer, input_shape):
    """Return `layer` with random groups, dilation, padding and bias, by its type."""
    layer = dict(layer)
    layer_type = layer["type"]
    if layer_type in ("conv", "dense") and rng.random() < 0.3:
        layer["bias"] = "untied" if layer_type == "conv" and rng.random() < 0.4 else False
    if layer_type in ("conv", "max-pool", "average-pool") and rng.random() < 0.7:
        sides = rng.integers(0, np.resize(layer["kernel"], 4)).tolist()
        layer["padding"] = "same" if rng.random() < 0.4 else sides
    if layer_type == "average-pool" and rng.random() < 0.6:
        layer["count_include_pad"] = bool(rng.integers(2))
    if layer_type != "conv":
        return layer
    if rng.random() < 0.25:
        layer["padding_value"] = -0.75
    if rng.random() < 0.4:
        max_dilations = np.subtract(input_shape[1:], 1) // np.maximum(
            np.subtract(layer["kernel"], 1), 1
        )
        layer["dilation"] = rng.integers(1, np.clip(max_dilations, 1, 3) + 1).tolist()
    channel_count = input_shape[0]
    if channel_count > 1 and rng.random() < 0.7:
        divisors = [count for count in range(2, channel_count + 1) if channel_count % count == 0]
        is_depthwise = rng.random() < 0.5
        groups = channel_count if is_depthwise else int(rng.choice(divisors))
        layer |= {
            "groups": groups,
            "maps": groups * (1 if is_depthwise else int(rng.integers(1, 4))),
        }
        layer.pop("connect", None)
    return layer


def make_merge_block(rng, input_name, shape, name):
    """Return some branches, followed by the layer `name` that concatenates or multiplies them."""
    branch = make_shape_preserving_layer(rng, shape, f"{name}-0") | {"input": input_name}
    layers = [branch]
    operands = [input_name, branch["name"]]
    variant = rng.choice(["concat", "multiply", "squeeze-and-excitation"], p=[0.4, 0.25, 0.35])
    if variant == "concat":
        if branch["type"] == "conv":
            branch["maps"] = int(rng.choice([1, 4, 16]))
        operands += operands[: rng.integers(2)]
    elif variant == "squeeze-and-excitation":
        gate = {"name": f"{name}-2", "type": "dense", "units": shape[0], "activation": "logistic"}
        layers += [{"name": f"{name}-1", "type": "global-average-pool"}, gate]
        operands = [operands[rng.integers(2)], gate["name"]]
    elif rng.random() < 0.3:
        operands[0] = branch["name"]  # a square
    merge = {"name": name, "type": "concat" if variant == "concat" else "multiply"}
    merge["inputs"] = rng.permutation(operands).tolist()
    merge["activation"] = str(rng.choice(["linear", "linear", "relu", *ACTIVATIONS]))
    return [*layers, merge]


def make_random_tensors(rng, masks):
    """Return normal float32 weights that are scaled by their fan-in, and 0 where masked."""
    tensors = {}
    for name, mask in masks.items():
        fan_in = max(mask[0].sum(), 3)
        tensors[name] = (rng.normal(size=mask.shape) * mask / np.sqrt(fan_in)).astype(np.float32)
    return tensors


def make_random_problem(seed, sample_count=5, **sections):
    """Return a random classifier. `sections` are added to its spec.

    Remainders of `seed` select the loss, color input, deslanting, and whether the net may branch.
    """
    rng = np.random.default_rng(seed)
    height, width = rng.integers(6, 15, 2).tolist()
    class_count = int(rng.integers(2, 12))
    loss = LOSSES[seed % len(LOSSES)]
    channel_count = 3 if seed % 7 == 2 else 1
    may_branch = seed % 3 != 0
    starts_with_conv = seed % 4 != 0

    values = {"input": {"size": [height, width], "range": [-0.3, 1.1]}, **sections}
    values["train"] = {"precision": "float32", **values.get("train", {})}
    values["input"] |= {"deslant": seed % 7 == 6, "channels": channel_count}
    output_layer = {"name": "out", "type": "dense", "units": class_count}
    layers = []
    wirings = {}
    shape = (channel_count, height, width)
    for index in range(rng.integers(2, 5)):
        is_conv = index == 0 and starts_with_conv
        layer_type = "conv" if is_conv else str(rng.choice(HIDDEN_LAYER_TYPES))
        input_name = f"L{index - 1}" if index else "input"
        if may_branch and shape[0] < 20 and rng.random() < 0.35:
            layers += make_merge_block(rng, input_name, shape, f"L{index}")
        elif may_branch and shape[0] < 10 and rng.random() < 0.4:
            layers += make_residual_block(rng, input_name, shape, f"L{index}")
        else:
            layer = make_random_layer(rng, layer_type, shape, f"L{index}", wirings)
            layers.append(draw_layer_options(rng, layer, shape))
        shape = make_net(values | {"layers": [*layers, output_layer]}, wirings).nodes[-2].shape

    layers.append(output_layer)
    if loss in ("distance", "map"):
        output_layer["activation"] = "tanh"
        layers.append({"name": "rbf", "type": "rbf", "units": class_count})
    elif loss == "squared-error":
        output_layer["activation"] = str(rng.choice(list(ACTIVATIONS)))
    net = make_net(values | {"layers": layers, "loss": loss, "rubbish": 3.0}, wirings)
    tensors = make_random_tensors(rng, net.masks)

    image_shape = [height - seed % 2, width - seed % 3]  # some are smaller than the input
    if channel_count > 1:
        image_shape.append(channel_count)
    images = rng.integers(0, 256, (sample_count, *image_shape), np.uint8)
    labels = rng.integers(0, class_count, sample_count).astype(np.int32)
    return Problem(net, tensors, images, labels)


def make_ctc_problem(seed, sample_count=5, width=None, **sections):
    """Return a CTC net of 3 classes, by default with few enough frames to try every path."""
    rng = np.random.default_rng(seed)
    layers = [
        {"name": "A", "type": "conv", "maps": 5, "kernel": 3, "padding": 1, "activation": "tanh"},
        {"name": "B", "type": "max-pool", "kernel": 2},
        {"name": "C", "type": "conv", "maps": 6, "kernel": 3, "padding": [0, seed % 2]},
        {"name": "out", "type": "conv", "maps": 4, "kernel": 1},
    ]
    size = [6, width or (10 if seed % 2 else 14)]
    net = make_net({"input": {"size": size}, "loss": "ctc", "layers": layers, **sections})
    labels = np.full((sample_count, 6), END_OF_LIST, np.int32)
    for label in labels:
        ignores_last_class = rng.random() < 0.4
        length = rng.integers(0, 4)
        label[:length] = rng.integers(0, 2 if ignores_last_class else 3, length)
        if ignores_last_class:
            label[length + 1] = 2
    tensors = {name: 2 * tensor for name, tensor in make_random_tensors(rng, net.masks).items()}
    return Problem(net, tensors, rng.integers(0, 256, (sample_count, *size), np.uint8), labels)


def make_layer_problem(seed, input_size, layers, sample_count=5, **sections):
    """Return a problem for the given layers, with random weights, images and labels."""
    rng = np.random.default_rng(seed)
    values = {"input": {"size": list(input_size)}, "layers": layers, **sections}
    net = make_net(values | {"train": {"precision": "float32", **values.get("train", {})}})
    images = rng.integers(0, 256, (sample_count, *input_size), np.uint8)
    labels = rng.integers(0, net.class_count, sample_count).astype(np.int32)
    return Problem(net, make_random_tensors(rng, net.masks), images, labels)


def make_model(problem):
    """Wrap the problem's net in a model whose preprocessing leaves its images unchanged."""
    size = problem.image_size
    preprocessing = PreprocessConfig(size, size, size, channels=problem.net.channels)
    classes = tuple(map(str, range(problem.net.class_count)))
    return Model(problem.net, problem.tensors, classes, preprocessing)


def train_model(problem, threads):
    """Train by the net's spec, with the problem's samples for both training and validation."""
    split = ClassificationSplit(problem.images, problem.labels)
    return fit(make_model(problem), split, split, threads).model


def assert_close(actual, expected, tolerance=1e-4):
    """Compare named tensors, each relative to its own largest value, so small ones count too."""
    assert actual.keys() == expected.keys()
    min_scale = 1e-3 * max(np.abs(tensor).max() for tensor in expected.values()) + 1e-6
    for name, tensor in expected.items():
        scale = max(np.abs(tensor).max(), min_scale)
        np.testing.assert_allclose(actual[name], tensor, 0, tolerance * scale, err_msg=name)


def are_weights_identical(first, second):
    """Return whether two dictionaries of tensors are equal bit for bit."""
    if first.keys() != second.keys():
        return False
    return all(first[name].tobytes() == second[name].tobytes() for name in first)
