"""Curvature against PyTorch and BackPACK, on equal weights and images. Results are compared too."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import grad

from bench.nets import get_named_net
from bench.tables import print_header, print_row
from bench.timing import (
    THREAD_COUNT,
    create_benchmark_model,
    load_mnist_train,
    measure_best_call_rates,
)
from mnistlm import Recogniser
from mnistlm.curvature.lanczos import compute_extreme_eigenpairs

GGN_SAMPLE_COUNT = 5000
EIGENVALUE_COUNT = 10
EIGENVALUE_BATCH_SIZE = 250
BACKPACK_BATCH_SIZES = (50, 250)
HVP_SAMPLE_COUNT = 1000
HVP_BATCH_SIZES = (125, 1000)
MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last)
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


def benchmark_curvature() -> None:
    benchmark_gauss_newton()
    print()
    benchmark_hessian_vector_products()


def benchmark_gauss_newton() -> None:
    """Print the times of the Gauss-Newton matrix's largest eigenvalues and exact diagonal."""
    recogniser = Recogniser(create_benchmark_model(get_named_net("strided")), THREAD_COUNT)
    module = _to_sequential(recogniser)
    images = load_mnist_train().images[:GGN_SAMPLE_COUNT]
    inputs = _compute_network_input(recogniser, images)
    analyze = partial(recogniser.hessian, images, distort=False, method="gauss-newton")

    seconds, analysis = _time_call(analyze, eigenvalues=EIGENVALUE_COUNT)
    peer_seconds, peer_eigenvalues = _time_call(_compute_torch_eigenvalues, module, inputs)
    difference = np.abs(np.divide(analysis.spectrum.eigenvalues, peer_eigenvalues) - 1).max()
    _print_comparison(f"{EIGENVALUE_COUNT} eigenvalues", seconds, peer_seconds, difference)

    seconds, analysis = _time_call(analyze)
    peer_runs = [
        _time_call(_compute_backpack_diagonal, module, inputs, batch_size)
        for batch_size in BACKPACK_BATCH_SIZES
    ]
    peer_seconds, peer_diagonal = min(peer_runs, key=lambda run: run[0])
    difference = max(map(_compute_relative_error, analysis.diagonal.values(), peer_diagonal))
    _print_comparison("exact diagonal", seconds, peer_seconds, difference)


def benchmark_hessian_vector_products() -> None:
    """Print the time of a Hessian-vector product against PyTorch's double backward, in float32.

    PyTorch gets the best of two batch sizes and two memory formats. It is timed with its gradient
    graphs retained between products, which takes memory for every sample, and with them rebuilt.
    """
    peer_titles = ["PyTorch, retained", "ratio", "PyTorch, rebuilt", "ratio"]
    print_header(["net", "mnistlm, ms", *peer_titles, "difference"])
    samples = load_mnist_train().take(np.arange(HVP_SAMPLE_COUNT))
    labels = torch.tensor(samples.labels).long()
    for name in ("strided", "lenet", "keras", "mlp"):
        recogniser = Recogniser(create_benchmark_model(get_named_net(name)), THREAD_COUNT)
        operator = recogniser.curvature_operator(samples.images, samples.labels, "hessian")
        vector = np.random.default_rng(0).standard_normal(operator.shape[0], np.float32)
        inputs = _compute_network_input(recogniser, samples.images)
        retained_calls = {}
        rebuilt_calls = {}
        for batch_size, memory_format in product(HVP_BATCH_SIZES, MEMORY_FORMATS):
            module = _to_sequential(recogniser).to(memory_format=memory_format)
            input_batches = inputs.to(memory_format=memory_format).split(batch_size)
            batches = list(zip(input_batches, labels.split(batch_size), strict=True))
            compute_gradients = partial(_compute_batch_gradients, module, batches)
            get_retained = list(compute_gradients()).copy
            multiply = partial(_compute_torch_hvp, module, vector)
            key = f"{batch_size} {memory_format}"
            retained_calls[f"retained {key}"] = partial(multiply, get_retained)
            rebuilt_calls[f"rebuilt {key}"] = partial(multiply, compute_gradients)
        calls = {"mnistlm": partial(operator.matvec, vector), **retained_calls, **rebuilt_calls}
        rates = measure_best_call_rates(calls)
        cells = [f"{1e3 / rates['mnistlm']:.1f}"]
        for peer_calls in (retained_calls, rebuilt_calls):
            peer_rate = max(rates[key] for key in peer_calls)
            cells += [f"{1e3 / peer_rate:.1f}", f"{rates['mnistlm'] / peer_rate:.1f}"]
        difference = _compute_relative_error(operator @ vector, multiply(compute_gradients))
        print_row(name, *cells, f"{difference:.0e}")


def _time_call(function: Callable, *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    """Return the seconds that the call took, and its result."""
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start_time, result


def _print_comparison(title: str, seconds: float, peer_seconds: float, difference: float) -> None:
    print(
        f"{title}: {seconds:.2f} s against {peer_seconds:.2f} s, {peer_seconds / seconds:.1f}x; "
        f"relative difference {difference:.0e}"
    )


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def _compute_network_input(recogniser: Recogniser, images: np.ndarray) -> Tensor:
    """Return the padded and scaled images [N, C, H, W] that the first layer receives."""
    return torch.from_numpy(recogniser.activations(images, "input")["input"])


def _to_sequential(recogniser: Recogniser) -> nn.Sequential:
    """Return the network in PyTorch's built-in modules, since BackPACK supports no others."""
    layers: list[nn.Module] = []
    for node in recogniser.model.members[0].net.nodes:
        if node.layer_type == "conv":
            channel_counts = node.input_shape[0], node.shape[0]
            layers.append(nn.Conv2d(*channel_counts, node.kernel, node.stride, node.padding[:2]))
        elif node.layer_type == "dense":
            layers += [nn.Flatten(), nn.Linear(prod(node.input_shape), node.shape[0])]
        elif node.layer_type == "max-pool":
            layers.append(nn.MaxPool2d(node.kernel, node.stride))
        else:
            raise ValueError(f"layer {node.name} has the unsupported type {node.layer_type!r}")
        if node.activation != "linear":
            layers.append(ACTIVATIONS[node.activation]())
    module = nn.Sequential(*layers)
    for parameter, tensor in zip(module.parameters(), recogniser.tensors.values(), strict=True):
        parameter.data = torch.from_numpy(tensor)
    return module


def _compute_batch_gradients(
    module: nn.Module, batches: list[tuple[Tensor, Tensor]]
) -> Iterator[Sequence[Tensor]]:
    """Yield each batch's term of the mean loss's gradient, with its graph."""
    sample_count = sum(len(labels) for _, labels in batches)
    for inputs, labels in batches:
        loss = nn.functional.cross_entropy(module(inputs), labels, reduction="sum") / sample_count
        yield grad(loss, list(module.parameters()), create_graph=True)


def _compute_torch_hvp(
    module: nn.Module, vector: np.ndarray, get_gradients: Callable[[], Iterable[Sequence[Tensor]]]
) -> np.ndarray:
    """Return the Hessian times `vector`, by differentiating each batch's gradient again."""
    weights = list(module.parameters())
    direction = _unflatten(vector, weights)
    return sum(
        _flatten(grad(gradient, weights, direction, retain_graph=True))
        for gradient in get_gradients()
    )


def _unflatten(vector: np.ndarray, weights: Sequence[Tensor]) -> list[Tensor]:
    parts = torch.from_numpy(vector.ravel()).split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


def _flatten(tensors: Iterable[Tensor]) -> np.ndarray:
    return np.concatenate([tensor.numpy().ravel() for tensor in tensors])


def _compute_backpack_diagonal(
    module: nn.Module, inputs: Tensor, batch_size: int
) -> list[np.ndarray]:
    """Return the exact Gauss-Newton diagonal of each parameter. It does not depend on labels."""
    from backpack import backpack, extend
    from backpack.extensions import DiagGGNExact

    warnings.filterwarnings("ignore", "Full backward hook")
    module = extend(module)
    loss_function = extend(nn.CrossEntropyLoss(reduction="sum"))
    totals = [torch.zeros_like(parameter) for parameter in module.parameters()]
    for batch in inputs.split(batch_size):
        with backpack(DiagGGNExact()):
            loss_function(module(batch), torch.zeros(len(batch), dtype=torch.long)).backward()
        for total, parameter in zip(totals, module.parameters(), strict=True):
            total += parameter.diag_ggn_exact
    return [total.numpy() / len(inputs) for total in totals]


def _compute_torch_eigenvalues(module: nn.Module, inputs: Tensor) -> list[float]:
    """Return the largest Gauss-Newton eigenvalues. Retained graphs save every forward pass."""
    weights = list(module.parameters())
    graphs = []
    for batch in inputs.split(EIGENVALUE_BATCH_SIZE):
        logits = module(batch.contiguous(memory_format=torch.channels_last))
        cotangent = torch.zeros_like(logits, requires_grad=True)
        vjp = grad(logits, weights, cotangent, create_graph=True)
        graphs.append((logits, logits.detach().softmax(1), cotangent, vjp))

    def compute_ggn_vector_product(vector: np.ndarray) -> np.ndarray:
        direction = _unflatten(vector, weights)
        total = 0
        for logits, probabilities, cotangent, vjp in graphs:
            (jvp,) = grad(vjp, cotangent, direction, retain_graph=True)
            loss_hvp = probabilities * (jvp - (probabilities * jvp).sum(1, keepdim=True))
            total += _flatten(grad(logits, weights, loss_hvp, retain_graph=True))
        return total / len(inputs)

    size = sum(weight.numel() for weight in weights)
    eigenpairs = compute_extreme_eigenpairs(compute_ggn_vector_product, size, EIGENVALUE_COUNT)
    return eigenpairs.values.tolist()
