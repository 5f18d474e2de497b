"""Each optimizer's steps against the float64 reference, and their independence of the threads."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.gradients import compute_gradient_sum
from helpers.random_networks import (
    Problem,
    are_weights_identical,
    assert_close,
    make_net,
    make_random_problem,
    train_model,
)

from mnistlm.engine import (
    OptimizerConfig,
    Samples,
    SessionState,
    StepParameters,
    TrainingSession,
    get_center_shapes,
    to_model_tensors,
)
from mnistlm.engine.compiler.cost_model import partition_batch
from mnistlm.spec import apply_settings
from mnistlm.training.initialization import initialize_tensors

PLAIN_TRAINING = {
    "epochs": 3,
    "rate": 0.003,
    "schedule": "constant",
    "warmup": 0,
    "weight_decay": 0,
    "centre": False,
    "max_step": 0,
}


def train_tensors(problem, threads=2):
    return train_model(problem, threads).tensors


def train_reference(problem):
    """Train in float64, with one batch per epoch, so that the order of samples cannot matter."""
    reference = problem.reference
    train = problem.net.spec.train
    sample_count = len(problem.labels)
    is_weight = np.zeros(len(reference.weights), bool)  # as opposed to a bias
    for name, indices in reference.weight_indices.items():
        is_weight[indices] = name.endswith("weight")
    velocity = np.zeros_like(reference.weights)
    second_moment = np.zeros_like(reference.weights)
    step_sizes = 1.0
    diagonals = []
    for step in range(1, train.epochs + 1):
        weights = reference.weights
        gradient = np.mean(list(map(reference.compute_gradient, problem.images, problem.labels)), 0)
        if train.optimizer == "diagonal-lm":
            per_sample = list(map(reference.estimate_hessian_diagonal, problem.images))
            diagonals.append(np.mean(per_sample, axis=0))
            # Each step after the first uses the estimate from the previous step's weights.
            step_sizes = 1 / (diagonals[max(step - 2, 0)] + problem.net.spec.hessian.damping)
        penalty = is_weight * (train.l2 * weights + train.l1 * np.sign(weights)) / sample_count
        weights = weights - train.rate * step_sizes * penalty
        if train.optimizer == "adam":
            velocity = 0.9 * velocity + 0.1 * gradient
            second_moment = 0.999 * second_moment + 0.001 * gradient**2
            bias_correction = np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            update = train.rate * bias_correction * velocity / (np.sqrt(second_moment) + 1e-8)
        else:
            velocity = train.momentum * velocity + train.rate * gradient
            update = step_sizes * velocity
        if train.max_step:
            update = update.clip(-train.max_step, train.max_step)
        weights = weights * (1 - train.weight_decay * is_weight) - update
        # Weights are stored as float32, whose rounding matters if a layer's steps are tiny.
        reference.weights = weights.astype(np.float32).astype(np.float64)
    return reference.unflatten(reference.weights)


@pytest.mark.parametrize("sample_count", [1, 21])
@pytest.mark.parametrize("seed", [2, 3, 5])
@pytest.mark.parametrize(
    "train",
    [
        {"optimizer": "sgd", "momentum": 0},
        {"optimizer": "sgd", "momentum": 0, "l1": 0.2, "l2": 0.5},
        {"optimizer": "sgd", "max_step": 0.002},
        {"optimizer": "adam", "weight_decay": 0.01},
        {"optimizer": "adam", "max_step": 0.002},
        {"optimizer": "diagonal-lm", "momentum": 0.7, "weight_decay": 0.01},
        {"optimizer": "diagonal-lm", "momentum": 0.7, "max_step": 0.002},
    ],
    ids=lambda train: "-".join(f"{key}={value}" for key, value in train.items()),
)
def test_optimizer_steps_match_reference(seed, sample_count, train):
    problem = make_random_problem(
        seed,
        sample_count,
        train=PLAIN_TRAINING | train,
        hessian={"damping": 0.3, "per_epoch": 1},
        distort={"severity": 0},
    )
    dropouts = [node.name for node in problem.net.nodes if node.layer_type == "dropout"]
    problem.net = apply_settings(problem.net, {f"layers.{name}.rate": 0 for name in dropouts})

    def subtract_initial(tensors):
        return {name: tensor - problem.tensors[name] for name, tensor in tensors.items()}

    expected = subtract_initial(train_reference(problem))
    assert_close(subtract_initial(train_tensors(problem)), expected, tolerance=5e-3)


def test_label_smoothing_mixes_in_uniform_target():
    problem = make_random_problem(0, 1, train={"label_smoothing": 0.2})
    reference = problem.reference
    (rng_key,) = problem.samples.compute_rng_keys()
    by_label = [
        reference.compute_gradient(problem.images[0], label, rng_key)
        for label in range(problem.net.class_count)
    ]
    expected = 0.8 * by_label[problem.labels[0]] + 0.2 * np.mean(by_label, axis=0)
    gradient, _ = compute_gradient_sum(problem, batch_size=1)
    assert_close(gradient, reference.unflatten(expected))


@pytest.mark.parametrize("seed", range(12))
def test_centering_preserves_network_function(seed):
    problem = make_random_problem(seed)
    rng = np.random.default_rng(seed)
    session = TrainingSession(problem.net, problem.image_size, 5, OptimizerConfig(), 1)
    session.load_state(SessionState(problem.tensors))
    shapes = get_center_shapes(problem.net)
    session.set_centers({name: rng.normal(size=shape) for name, shape in shapes.items()})
    expected = list(map(problem.reference.compute_sample_loss, problem.images, problem.labels))
    losses = session.evaluate(problem.samples).losses
    np.testing.assert_allclose(losses, expected, rtol=1e-3, atol=1e-4)
    tensors = to_model_tensors(problem.net, session.get_weights(), session.get_centers())
    assert_close(tensors, problem.tensors)


@pytest.mark.parametrize("seed", [1, 2, 7, 10])
def test_frozen_layer_is_unchanged_while_others_train_as_before(seed):
    train = {"epochs": 1, "optimizer": "sgd", "weight_decay": 0.1, "l2": 0.1, "warmup": 0}
    problem = make_random_problem(seed, 20, train=train)
    unfrozen = train_tensors(problem)
    for node in problem.net.nodes:
        initial = {name: problem.tensors[name] for name in node.tensor_shapes}
        if not initial:
            continue
        net = apply_settings(problem.net, {f"layers.{node.name}.frozen": True})
        tensors = train_tensors(replace(problem, net=net))
        assert_close(tensors, unfrozen | initial)
        for name, expected in initial.items():
            np.testing.assert_array_equal(tensors[name], expected)


def make_large_dense_problem(**sections):
    layers = [
        {"type": "dense", "units": 700, "activation": "tanh"},
        {"type": "dense", "units": 190, "activation": "tanh"},
        {"type": "dense", "units": 3},
    ]
    net = make_net({"input": {"size": 14}, "layers": layers, **sections})
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (45, 14, 14), np.uint8)
    return Problem(net, initialize_tensors(net), images, rng.integers(0, 3, 45, np.int32))


def test_staged_dense_layers_give_same_gradient():
    problem = make_large_dense_problem()
    assert partition_batch(problem.net, 40, False, True).is_staged
    assert not partition_batch(problem.net, 1, False, True).is_staged
    staged, _ = compute_gradient_sum(problem, batch_size=40, threads=3)
    unstaged, _ = compute_gradient_sum(problem, batch_size=1, threads=3)
    assert_close(staged, unstaged)


@pytest.mark.parametrize("seed", [0, 1, 4, 7, "dense"])
def test_trained_weights_depend_on_seed_but_not_thread_count(seed):
    train = {"epochs": 3, "batch_size": 100, "rate": 1e-4, "skip": 0.5}
    if seed == "dense":
        problem = make_large_dense_problem(train=train)
    else:
        problem = make_random_problem(seed, 450, train=train)
    expected = train_tensors(problem, threads=1)
    assert not are_weights_identical(expected, problem.tensors)
    for threads in (2, 3, 7):
        assert are_weights_identical(train_tensors(problem, threads), expected)
    problem.net = apply_settings(problem.net, {"train.seed": 1})
    assert not are_weights_identical(train_tensors(problem), expected)


def test_asynchronous_training_loses_no_update():
    """Each step moves every weight by exactly `max_step`, whichever weights it has read."""
    step_count = 20_000
    max_step = 2.0**-12
    net = make_net(
        {
            "input": {"size": 12},
            "layers": [{"type": "dense", "units": 40}],
            "loss": "squared-error",
            "targets": [1e5, 1e5],
        }
    )
    session = TrainingSession(net, (12, 12), 1, OptimizerConfig(asynchronous=True), 6)
    session.set_step_sizes(net.masks)
    white_image = np.full((1, 12, 12), 255, np.uint8)
    samples = Samples(white_image, np.zeros(step_count, int), labels=np.zeros(1, int))
    steps = StepParameters(
        learning_rate=np.ones(step_count),
        severity=np.zeros(step_count),
        weight_decay=np.zeros(step_count),
        max_step=np.full(step_count, max_step),
        previous_step_count=0,
    )
    session.train_batches(samples, steps)
    for tensor in session.get_weights().values():
        np.testing.assert_array_equal(tensor, step_count * max_step)
