"""Curvature with many classes: exact results, in memory that is linear in the class count."""

import tracemalloc

import numpy as np
import pytest
from helpers.curvature import multiply_tensors
from helpers.random_networks import Problem, assert_close, make_net, make_random_tensors

from mnistlm.engine import CurvatureSession, Samples, curvature_session

IMAGE_SIZE = (4, 5)
HIDDEN_LAYERS = [
    {"type": "conv", "maps": 2, "kernel": 2, "activation": "tanh"},
    {"type": "dense", "units": 6, "activation": "relu"},  # zeros make the pullback singular
]
POOLED_HIDDEN_LAYERS = [
    {"type": "conv", "maps": 3, "kernel": 1, "activation": "relu"},
    {"type": "max-pool", "kernel": 2},
    {"type": "dropout", "rate": 0.5},
]
# By name: the loss, the hidden layers, and the output layer without its size.
ARCHITECTURES = {
    "softmax": ("cross-entropy", HIDDEN_LAYERS, {"type": "dense"}),
    "softmax-after-pool": ("cross-entropy", POOLED_HIDDEN_LAYERS, {"type": "dense"}),
    "softmax-regression": ("cross-entropy", [], {"type": "dense"}),
    "logistic": ("binary-cross-entropy", HIDDEN_LAYERS, {"type": "dense"}),
    "linear": ("squared-error", HIDDEN_LAYERS, {"type": "dense"}),
    "tanh": ("squared-error", HIDDEN_LAYERS, {"type": "dense", "activation": "tanh"}),
    "rbf": ("map", [{"type": "dense", "units": 24, "activation": "tanh"}], {"type": "rbf"}),
}


def make_problem(architecture, class_count, sample_count):
    loss, hidden_layers, output_layer = ARCHITECTURES[architecture]
    layers = [*hidden_layers, output_layer | {"name": "out", "units": class_count}]
    net = make_net({"input": {"size": IMAGE_SIZE}, "layers": layers, "loss": loss, "rubbish": 20.0})
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (sample_count, *IMAGE_SIZE), np.uint8)
    labels = random.integers(0, class_count, sample_count)
    return Problem(net, make_random_tensors(random, net.masks), images, labels)


def open_session(problem):
    session = CurvatureSession(problem.net, problem.tensors, IMAGE_SIZE)
    return session, Samples.from_arrays(problem.images, problem.labels)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_ggn_diagonal_and_product_match_reference(architecture, monkeypatch):
    monkeypatch.setattr(curvature_session, "MAX_ROOT_FLOATS", 50_000)  # forces several runs
    problem = make_problem(architecture, class_count=43, sample_count=3)
    session, samples = open_session(problem)
    reference = problem.reference
    ggn = reference.compute_ggn(problem.images)
    direction = np.random.default_rng(1).normal(size=len(ggn))

    assert_close(session.compute_ggn_diagonal(samples), reference.unflatten(ggn.diagonal()))
    product = multiply_tensors(session.create_ggn_product, reference.unflatten(direction), samples)
    assert_close(product, reference.unflatten(ggn @ direction))


def test_sampled_ggn_diagonal_draws_new_signs_for_each_run(monkeypatch):
    monkeypatch.setattr(curvature_session, "MAX_ROOT_FLOATS", 1)  # one pass in each run
    session, samples = open_session(make_problem("linear", class_count=400, sample_count=1))
    exact = session.compute_ggn_diagonal(samples)
    assert_close(session.compute_ggn_diagonal(samples, max_passes=399), exact, 0.25)


def test_ggn_product_is_accurate_for_confident_predictions():
    problem = make_problem("softmax-regression", class_count=5, sample_count=1)
    problem.tensors["out.bias"][0] = 20  # the other probabilities are below float32's epsilon
    session, samples = open_session(problem)
    logits, _ = problem.reference.forward(problem.images[0])
    probabilities = np.exp(logits) / np.exp(logits).sum()
    direction = np.arange(1.0, 6.0)

    product = multiply_tensors(session.create_ggn_product, {"out.bias": direction}, samples)
    expected = probabilities * (direction - probabilities @ direction)
    np.testing.assert_allclose(product["out.bias"], expected, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["softmax", "logistic", "linear", "rbf"])
def test_curvature_memory_is_linear_in_class_count(architecture):
    class_count = 4000
    problem = make_problem(architecture, class_count, sample_count=4)
    session, samples = open_session(problem)
    tracemalloc.start()
    try:
        multiply_tensors(session.create_ggn_product, problem.tensors, samples)
        multiply_tensors(session.create_hessian_product, problem.tensors, samples)
        session.compute_ggn_diagonal(samples)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    one_dense_hessian_bytes = class_count**2 * np.dtype(np.float32).itemsize
    assert peak_bytes < one_dense_hessian_bytes
