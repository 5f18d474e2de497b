"""`to_torch` in libraries that inspect a module's classes and graph: BackPACK and curvlinops."""

import copy
import pickle

import numpy as np
import pytest
from helpers.random_networks import Problem, assert_close, make_model, make_random_tensors

from mnistlm import Recogniser
from mnistlm.spec import load_net

torch = pytest.importorskip("torch")
# BackPACK warns about its converter's untraced nodes, and PyTorch about BackPACK's hooks.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

CONV = {"type": "conv", "maps": 4, "kernel": 3, "padding": 1}
SPECS = {
    "sequential": [
        CONV | {"stride": 2, "padding": "same"},
        CONV | {"connect": {"fan_in": 2}, "activation": "tanh"},
        {"type": "max-pool", "kernel": 2},
        CONV | {"groups": 4, "bias": False},
        {"type": "dense", "units": 6},
        {"type": "dropout"},
        {"type": "dense", "units": 3},
    ],
    "residual": [
        CONV | {"name": "stem", "activation": "scaled-tanh"},
        CONV | {"connect": {"fan_in": 2}},
        CONV | {"name": "branch", "activation": "linear"},
        {"type": "add", "inputs": ["stem", "branch"], "activation": "relu"},
        {"type": "global-average-pool"},
        {"type": "dense", "units": 3},
    ],
}


def make_problem(name):
    """Return random weights and images for a preset, or for an entry of SPECS."""
    net = load_net({"input": {"size": 8}, "layers": SPECS[name]} if name in SPECS else name)
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (3, *net.input_size), np.uint8)
    return Problem(net, make_random_tensors(rng, net.masks), images, np.arange(3))


def to_torch(problem):
    """Return (module, float images, labels)."""
    module = Recogniser(make_model(problem)).to_torch()
    return module, torch.tensor(problem.images)[:, None] / 255, torch.tensor(problem.labels)


def run_backpack(problem, extension_name, use_converter):
    backpack = pytest.importorskip("backpack")
    module, images, labels = to_torch(problem)
    module = backpack.extend(module, use_converter=use_converter)
    loss = backpack.extend(torch.nn.CrossEntropyLoss(reduction="sum"))(module(images), labels)
    with backpack.backpack(getattr(backpack.extensions, extension_name)()):
        loss.backward()
    return dict(module.named_parameters())


@pytest.mark.parametrize(("name", "use_converter"), [("sequential", False), ("residual", True)])
def test_backpack_ggn_diagonal_matches_reference(name, use_converter):
    problem = make_problem(name)
    parameters = run_backpack(problem, "DiagGGNExact", use_converter)
    masks = problem.net.masks
    diagonal = {name: parameters[name].diag_ggn_exact.numpy() * masks[name] for name in masks}
    reference = problem.reference
    expected = sum(map(reference.compute_ggn_diagonal, problem.images))
    assert_close(diagonal, reference.unflatten(expected))


@pytest.mark.parametrize(("name", "use_converter"), [("default", False), ("residual", True)])
def test_backpack_computes_kronecker_factors(name, use_converter):
    for parameter in run_backpack(make_problem(name), "KFAC", use_converter).values():
        assert np.prod([len(factor) for factor in parameter.kfac]) == parameter.numel()


@pytest.mark.parametrize("name", SPECS)
def test_curvlinops_ggn_product_matches_reference(name):
    curvlinops = pytest.importorskip("curvlinops")
    problem = make_problem(name)
    module, images, labels = to_torch(problem)
    loss = torch.nn.CrossEntropyLoss(reduction="sum")
    parameters = list(module.parameters())
    operator = curvlinops.GGNLinearOperator(module, loss, parameters, [(images, labels)])
    direction = np.random.default_rng(1).normal(size=operator.shape[1])
    product = operator @ torch.tensor(direction).float()
    reference = problem.reference
    expected = sum(reference.ggn_vector_product(direction, image) for image in problem.images)
    assert_close(reference.unflatten(product.numpy()), reference.unflatten(expected))


@pytest.mark.parametrize("name", ["default", "lenet5", "residual"])
@pytest.mark.parametrize("operator_name", ["HessianLinearOperator", "KFACLinearOperator"])
def test_curvlinops_operator_is_symmetric(name, operator_name):
    curvlinops = pytest.importorskip("curvlinops")
    module, images, labels = to_torch(make_problem(name))
    layers = [layer for layer in module if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    operator_class = getattr(curvlinops, operator_name)
    operator = operator_class(module, torch.nn.CrossEntropyLoss(), parameters, [(images, labels)])
    vectors = torch.randn(operator.shape[1], 2, generator=torch.Generator().manual_seed(0))
    projection = vectors.T @ (operator @ vectors)
    assert projection.abs().max() > 0
    assert (projection - projection.T).abs().max() < 1e-3 * projection.abs().max()


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), torch.fx.symbolic_trace],
)
def test_duplicated_module_keeps_masks(duplicate):
    problem = make_problem("residual")
    module, images, _ = to_torch(problem)
    duplicated = duplicate(module)
    logits = duplicated(images)
    assert torch.equal(logits, module(images))
    logits.sum().backward()
    for name, parameter in duplicated.named_parameters():
        assert not parameter.grad.numpy()[~problem.net.masks[name]].any()
