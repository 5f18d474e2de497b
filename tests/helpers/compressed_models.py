"""Random models that are sparse or quantized."""

from dataclasses import replace

import numpy as np
from helpers.random_networks import make_model, make_random_problem
from msgspec import structs

from mnistlm.compression.calibration import CalibrationData
from mnistlm.compression.quantization import quantize_model
from mnistlm.imaging import PreprocessConfig
from mnistlm.models import Model
from mnistlm.spec import load_net


def make_random_model(seed, sample_count=40):
    """Return (model, problem). By seed modulo 3: dense, with sparse weights, or sparse kernels."""
    problem = make_random_problem(seed, sample_count)
    problem.images[0] = 0
    problem.images[1] = 255
    problem.images[2, :, ::2] = 0
    rng = np.random.default_rng(seed)
    for name, tensor in problem.tensors.items():
        if name.endswith("weight") and seed % 3 and tensor.ndim > 1:
            kernel_mask_shape = (*tensor.shape[:2], 1, 1)[: tensor.ndim]
            tensor *= rng.random(tensor.shape if seed % 3 == 1 else kernel_mask_shape) < 0.3
    return make_model(problem), problem


def make_random_quantized_model(seed, bits=None):
    """Return (quantized model, problem). By default, the seed selects the bits."""
    model, problem = make_random_model(seed)
    bits = bits or (8, 4, 2, 4)[seed % 4]
    return quantize_model(model, bits, CalibrationData(problem.images, 0, 1)), problem


def make_pruned_model(spec, density, bits=None):
    """Return random weights of which the fraction `density` is nonzero, quantized to `bits`."""
    net = load_net(spec)
    rng = np.random.default_rng(0)
    tensors = {}
    for name, mask in net.masks.items():
        fan_in = mask[0].size
        values = rng.normal(0, (2 / fan_in / density) ** 0.5 if mask.ndim > 1 else 0.1, mask.shape)
        values *= mask & (rng.random(mask.shape) < density)
        if name == "depthwise.weight":
            values *= np.eye(len(values))[:, :, None, None]
        tensors[name] = values.astype(np.float32)
    classes = tuple(map(str, range(net.class_count)))
    config = PreprocessConfig(*[net.input_size] * 3, channels=net.channels)
    model = Model(net, tensors, classes, config)
    images = rng.integers(0, 256, (8, *config.shape), np.uint8)
    return quantize_model(model, bits, CalibrationData(images, 0, 1)) if bits else model


def rename_classes_and_output_layer(model, classes, layer_name):
    *hidden_layers, output_layer = model.net.spec.layers
    layers = (*hidden_layers, structs.replace(output_layer, name=layer_name))
    net = model.net.with_spec(structs.replace(model.net.spec, layers=layers))
    tensors = {
        name.replace(f"{output_layer.name}.", f"{layer_name}."): tensor
        for name, tensor in model.tensors.items()
    }
    return replace(model, net=net, tensors=tensors, classes=classes)
