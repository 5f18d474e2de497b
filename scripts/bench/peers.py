"""Training steps in PyTorch and JAX: plain SGD on one fixed batch, without augmentation."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from mnistlm.engine.target import get_target
from mnistlm.spec import INPUT, Net, Node
from mnistlm.training.initialization import initialize_tensors

TrainingStep = Callable[[], object]
LEARNING_RATE = 0.01


def build_torch_model(net: Net) -> Any:
    """Return `net` as a PyTorch module, with batch normalization where mnistlm has it."""
    from torch import nn

    from mnistlm.interop.torch_export import TorchNet

    model = TorchNet(net, initialize_tensors(net))
    for name in net.batch_norm_layers:
        layer = model.get_submodule(name)
        layer.bias = None
        setattr(model, name, nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels)))
    return model


def create_torch_step(
    net: Net,
    batch_size: int,
    *,
    channels_last: bool = True,
    compiled: bool = False,
    bfloat16: bool = False,
) -> TrainingStep:
    """Return a function that takes one training step in PyTorch."""
    import torch

    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    model = build_torch_model(net).to(memory_format=memory_format)
    images = torch.rand(batch_size, net.channels, *net.input_size).to(memory_format=memory_format)
    labels = torch.randint(net.class_count, (batch_size,))
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, fused=not channels_last)

    def compute_loss() -> Any:
        with torch.autocast("cpu", torch.bfloat16) if bfloat16 else nullcontext():
            return torch.nn.functional.cross_entropy(model.forward_layers(images), labels)

    forward = torch.compile(compute_loss, dynamic=False) if compiled else compute_loss

    def take_step() -> None:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    return take_step


def apply_jax_layer(node: Node, weights: dict, x: Any, *other_inputs: Any) -> Any:
    """Return the layer's output before its activation. Tensors are [N, H, W, C]."""
    import jax

    weight = weights.get(f"{node.name}.weight")
    bias = weights.get(f"{node.name}.bias")
    if node.layer_type == "conv":
        top, left, bottom, right = node.padding
        padding = [(top, bottom), (left, right)]
        layouts = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(
            x,
            weight,
            node.stride,
            padding,
            dimension_numbers=layouts,
            feature_group_count=node.groups,
        )
        return y + bias
    if node.layer_type == "dense":
        return x.reshape(len(x), -1) @ weight + bias
    if node.layer_type == "add":
        return sum(other_inputs, x)
    # Pooling by a reshape trains much faster than reduce_window on the CPU.
    channels, height, width = node.shape
    kernel_height, kernel_width = node.kernel
    cropped = x[:, : kernel_height * height, : kernel_width * width]
    windows = cropped.reshape(len(x), height, kernel_height, width, kernel_width, channels)
    return windows.max((2, 4)) if node.layer_type == "max-pool" else windows.mean((2, 4))


def create_jax_step(net: Net, batch_size: int) -> TrainingStep:
    """Return a function that takes one training step in JAX."""
    import jax
    import jax.numpy as jnp

    activations = {"tanh": jnp.tanh, "relu": jax.nn.relu, "linear": lambda x: x}

    def compute_loss(weights: dict, x: Any, labels: Any) -> Any:
        outputs = {INPUT: x}
        for node in net.nodes:
            x = apply_jax_layer(node, weights, *(outputs[name] for name in node.inputs))
            if node.name in net.batch_norm_layers:
                x = jax.nn.standardize(x, (0, 1, 2)) + weights[f"{node.name}.bias"]
            x = activations[node.activation](x)
            outputs[node.name] = x
        return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean()

    def apply_sgd(weights: dict, images: Any, labels: Any) -> dict:
        gradients = jax.grad(compute_loss)(weights, images, labels)
        return {name: weights[name] - LEARNING_RATE * gradients[name] for name in weights}

    rng = np.random.default_rng(0)
    compiled_sgd = jax.jit(apply_sgd, donate_argnums=0)
    shapes = {name: (*mask.shape[2:], *mask.shape[1::-1]) for name, mask in net.masks.items()}
    weights = {name: jnp.asarray(rng.normal(0, 0.05, shape)) for name, shape in shapes.items()}
    images = jnp.asarray(rng.random((batch_size, *net.input_size, net.channels)))
    labels = jnp.asarray(rng.integers(0, net.class_count, batch_size))

    def take_step() -> None:
        weights.update(jax.block_until_ready(compiled_sgd(weights, images, labels)))

    return take_step


def create_peer_steps(net: Net, batch_size: int, torch_compile: bool) -> dict[str, TrainingStep]:
    """Return a training step for each configuration of each framework, by name."""
    import torch

    steps = {
        "PyTorch": create_torch_step(net, batch_size, channels_last=False),
        "PyTorch channels-last": create_torch_step(net, batch_size),
        "JAX": create_jax_step(net, batch_size),
    }
    has_bfloat16 = get_target().has_bfloat16  # elsewhere PyTorch emulates it, many times slower
    if has_bfloat16:
        steps["PyTorch bf16"] = create_torch_step(net, batch_size, bfloat16=True)
    if torch_compile:
        torch.compiler.reset()  # or it stops compiling after eight networks
        steps["torch.compile"] = create_torch_step(net, batch_size, compiled=True)
    if torch_compile and has_bfloat16:
        steps["torch.compile bf16"] = create_torch_step(
            net, batch_size, compiled=True, bfloat16=True
        )
    return steps
