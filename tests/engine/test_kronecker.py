"""The factors and the step of "kronecker-lm", against float64 references."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.kronecker import compute_factors, multiply_kronecker, to_matrices
from helpers.random_networks import (
    Problem,
    are_weights_identical,
    assert_close,
    make_ctc_problem,
    make_net,
    make_random_problem,
    make_random_tensors,
    train_model,
)
from scipy.linalg import fractional_matrix_power

from mnistlm.engine import (
    CurvatureSession,
    KroneckerEstimator,
    OptimizerConfig,
    SessionState,
    StepParameters,
    TrainingSession,
    list_factors,
    plan_layer_factors,
    plan_training_factors,
)
from mnistlm.engine.kronecker_estimator import compute_typical_norm
from mnistlm.spec import apply_settings, load_net

KRONECKER = {"optimizer": "kronecker-lm"}
NO_AUGMENTATION = {"severity": 0}


def remove_dropout(problem):
    dropouts = [node.name for node in problem.net.nodes if node.layer_type == "dropout"]
    net = apply_settings(problem.net, {f"layers.{name}.rate": 0 for name in dropouts})
    return replace(problem, net=net)


def make_problem(layers, size, sample_count, **sections):
    rng = np.random.default_rng(0)
    net = make_net({"input": {"size": size}, "layers": layers, **sections})
    images = rng.integers(0, 256, (sample_count, size, size), np.uint8)
    labels = rng.integers(0, net.class_count, sample_count, np.int32)
    return Problem(net, make_random_tensors(rng, net.masks), images, labels)


def make_wide_problem(sample_count=5, **sections):
    """Its dense layers have row and column factors, and block-diagonal ones with a remainder."""
    layers = [
        {"type": "conv", "maps": 3, "kernel": 2, "activation": "tanh"},
        {"type": "dense", "units": 75, "activation": "tanh"},
        {"type": "dense", "units": 41, "activation": "tanh"},
        {"type": "dense", "units": 3},
    ]
    return make_problem(layers, 10, sample_count, **sections)


def make_winograd_problem(sample_count=5, **sections):
    convolution = {"type": "conv", "maps": 16, "kernel": 3, "padding": 1, "activation": "tanh"}
    layers = [
        convolution | {"name": "A"},
        convolution | {"name": "B"},
        {"type": "add", "inputs": ["A", "B"]},
        {"type": "global-average-pool"},
        {"type": "dense", "units": 3},
    ]
    return make_problem(layers, 4, sample_count, **sections)


def make_grouped_problem(sample_count=5, **sections):
    convolution = {"type": "conv", "activation": "tanh"}
    layers = [
        convolution | {"maps": 12, "kernel": 2, "stride": 2, "bias": "untied"},
        convolution | {"maps": 12, "kernel": 3, "padding": 1, "groups": 12, "bias": False},
        convolution | {"maps": 18, "kernel": 3, "padding": 2, "groups": 3, "dilation": 2},
        convolution | {"maps": 5, "kernel": 1, "bias": False},
        {"type": "dense", "units": 3},
    ]
    return make_problem(layers, 8, sample_count, **sections)


def make_named_problem(name, sample_count=5, **sections):
    """`name` is "wide", "winograd", "grouped", "ctc", or the seed of a random net."""
    if name == "grouped":
        return make_grouped_problem(sample_count, **sections)
    if name == "wide":
        return make_wide_problem(sample_count, **sections)
    if name == "winograd":
        return make_winograd_problem(sample_count, **sections)
    if name == "ctc":
        return make_ctc_problem(1, sample_count, **sections)
    return remove_dropout(make_random_problem(name, sample_count, **sections))


@pytest.mark.parametrize("name", [*range(8), "wide", "grouped", "ctc"])
def test_factors_match_reference(name):
    problem = make_named_problem(name, sample_count=3)
    nodes = [node for node in problem.net.nodes if node.is_matrix]
    layers = {node.name: plan_layer_factors(node, 16, max_joint_fan_in=8) for node in nodes}
    session = CurvatureSession(problem.net, problem.tensors, problem.image_size, threads=2)
    factors = session.compute_kronecker_factors(problem.samples, layers, max_passes=100)
    assert_close(to_matrices(layers, factors), compute_factors(problem, layers), tolerance=1e-3)


def test_one_pass_estimate_of_output_factor_is_unbiased():
    problem = make_wide_problem(sample_count=3)
    layers = plan_training_factors(problem.net)
    repeated = replace(problem, images=problem.images.repeat(1000, axis=0), labels=None)
    session = CurvatureSession(problem.net, problem.tensors, problem.image_size)
    factors = session.compute_kronecker_factors(repeated.samples, layers, max_passes=1)
    assert_close(to_matrices(layers, factors), compute_factors(problem, layers), tolerance=0.1)


@pytest.mark.parametrize("name", [1, 2, "wide", "winograd", "grouped"])
def test_input_preconditioners_are_inverse_roots_of_centered_moments(name):
    problem = make_named_problem(name, train=KRONECKER, distort=NO_AUGMENTATION)
    layers = plan_training_factors(problem.net)
    estimator = KroneckerEstimator(problem.net, problem.image_size, layers)
    estimate = estimator.compute_estimate(problem.tensors, {}, problem.samples, severity=0)
    moments = compute_factors(problem, layers, estimate.centres)
    actual = to_matrices(layers, estimate.factors)
    expected = {}
    for layer in layers.values():
        for name, size, _ in layer.inputs:
            damped = moments[name] / moments[name].diagonal().mean() + 0.03 * np.eye(size)
            expected[name] = fractional_matrix_power(damped, -0.5).real
    assert_close({name: actual[name] for name in expected}, expected, tolerance=2e-3)


def test_output_preconditioner_follows_sign_of_batch_norm_gain():
    """Negating a channel's gain and its weights keeps the function, and negates its gradient."""
    problem = make_winograd_problem(train=KRONECKER | {"batch_norm": True}, distort=NO_AUGMENTATION)
    layers = plan_training_factors(problem.net)
    estimator = KroneckerEstimator(problem.net, problem.image_size, layers)

    def estimate_preconditioner(gains):
        weights = dict(problem.tensors)
        for layer in problem.net.batch_norm_gain_layers:
            weights[f"{layer}.gain"] = gains
            weights[f"{layer}.shift"] = np.zeros_like(gains)
            weights[f"{layer}.weight"] = weights[f"{layer}.weight"] * gains[:, None, None, None]
            weights[f"{layer}.bias"] = weights[f"{layer}.bias"] * gains
        return estimator.compute_estimate(weights, {}, problem.samples, 0).factors["B.output"][0]

    signs = np.resize(np.float32([1, -1, -1]), 16)
    expected = estimate_preconditioner(np.ones_like(signs)) * np.outer(signs, signs)
    np.testing.assert_allclose(estimate_preconditioner(signs), expected, atol=1e-4)


def take_reference_steps(problem, config, step_sizes, preconditioners, steps):
    """Return the weights after full-batch steps. `preconditioners` lists matrices by tensor."""
    reference = problem.reference
    tensors = reference.unflatten(reference.weights)
    velocities = dict.fromkeys(tensors, 0)
    second_moments = dict.fromkeys(tensors, 0)
    beta = config.momentum
    for index, rate in enumerate(steps.learning_rate):
        reference.weights = np.concatenate([tensor.ravel() for tensor in tensors.values()])
        gradients = np.mean(
            list(map(reference.compute_gradient, problem.images, problem.labels)), 0
        )
        for name, gradient in reference.unflatten(gradients).items():
            tensor = tensors[name]
            if name.endswith("bias"):
                velocities[name] = beta * velocities[name] + (1 - beta) * gradient
                second_moments[name] = 0.999 * second_moments[name] + 0.001 * gradient**2
                correction = np.sqrt(1 - 0.999 ** (index + 1)) / (1 - beta ** (index + 1))
                direction = correction * velocities[name] / (np.sqrt(second_moments[name]) + 1e-8)
                decay = 0
            else:
                mask = step_sizes[name] > 0
                gradient = gradient + config.l1 * np.sign(tensor) + config.l2 * tensor
                velocities[name] = beta * velocities[name] + gradient
                direction = mask * (gradient + beta * velocities[name])
                if name in preconditioners:
                    direction = mask * multiply_kronecker(preconditioners[name], direction)
                direction /= np.linalg.norm(direction) or 1
                decay = steps.weight_decay[index] + rate * config.relative_decay
            limit = steps.max_step[index]
            update = (rate * step_sizes[name] * direction).clip(-limit, limit)
            tensors[name] = (1 - decay) * tensor - update
    return tensors


@pytest.mark.parametrize("preconditioned", [True, False])
@pytest.mark.parametrize(
    ("name", "sample_count"),
    [
        (0, 3),
        (2, 1),
        (3, 21),
        (5, 9),
        (8, 2),
        ("wide", 1),
        ("wide", 9),
        ("winograd", 9),
        ("grouped", 1),
        ("grouped", 9),
        ("ctc", 2),
    ],
)
def test_normalized_steps_match_reference(name, sample_count, preconditioned):
    rng = np.random.default_rng(0)
    problem = make_named_problem(name, sample_count, train=KRONECKER)
    step_sizes = {}
    for name, mask in problem.net.masks.items():
        is_kept = mask & (rng.random(mask.shape) < 0.8)  # as after pruning
        step_sizes[name] = rng.uniform(0.3, 2) * is_kept
    layers = plan_training_factors(problem.net) if preconditioned else {}
    factors = {}
    for factor in list_factors(layers.values()):
        noise = rng.normal(size=factor.shape)
        factors[factor.name] = noise @ noise.mT / factor.block_size + np.eye(factor.block_size)
    matrices = to_matrices(layers, factors)
    preconditioners = {
        f"{name}.weight": [matrices[factor.name] for factor in layer.factors]
        for name, layer in layers.items()
    }
    config = OptimizerConfig(
        momentum=0.8,
        adam=True,
        l1=1e-4,
        l2=1e-3,
        normalized=True,
        preconditioned=preconditioned,
        relative_decay=0.06,
    )
    steps = StepParameters(
        learning_rate=np.array([0.01, 0.02, 0.005]),
        severity=np.zeros(3),
        weight_decay=np.array([0, 0.001, 0]),
        max_step=np.array([1, 1, 0.001]),
        previous_step_count=0,
    )

    session = TrainingSession(problem.net, problem.image_size, sample_count, config, threads=2)
    session.load_state(SessionState(problem.tensors))
    session.set_step_sizes(step_sizes)
    session.set_preconditioners(factors)
    session.train_batches(problem.samples[np.tile(np.arange(sample_count), 3)], steps)

    def subtract_initial(tensors):
        return {name: tensor - problem.tensors[name] for name, tensor in tensors.items()}

    expected = take_reference_steps(problem, config, step_sizes, preconditioners, steps)
    assert_close(subtract_initial(session.get_weights()), subtract_initial(expected), 5e-3)


@pytest.mark.parametrize("name", [1, 4, "wide", "winograd", "grouped"])
def test_trained_weights_do_not_depend_on_thread_count(name):
    train = KRONECKER | {"epochs": 3, "batch_size": 40, "batch_norm": name != "wide"}
    problem = make_named_problem(name, 150, train=train)
    expected = train_model(problem, threads=1).tensors
    assert not are_weights_identical(expected, problem.tensors)
    for threads in (2, 7):
        assert are_weights_identical(train_model(problem, threads).tensors, expected)


@pytest.mark.parametrize("preset", ["default", "best", "fashion", "reader", "resnet", "tiny"])
def test_factor_products_are_small_fraction_of_convolutional_step(preset):
    net = load_net(preset, {"train.optimizer": "kronecker-lm"})
    product_cost = sum(layer.multiply_add_count for layer in plan_training_factors(net).values())
    assert product_cost < 0.1 * 3 * net.spec.train.batch_size * net.connection_count


def test_typical_norm_ignores_outlying_and_zero_rows():
    weight = np.ones((6, 4))
    assert compute_typical_norm(weight) == pytest.approx(np.linalg.norm(weight))
    weight[0] = 1000
    weight[1] = 0
    assert compute_typical_norm(weight) == pytest.approx(np.sqrt(5 * 4))
    assert compute_typical_norm(0 * weight) > 0
