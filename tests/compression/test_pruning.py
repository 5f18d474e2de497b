"""Pruning: the sparsity reached, the criteria, the scored samples, and channel removal."""

import numpy as np
import pytest
from helpers.compressed_models import make_random_model
from helpers.random_networks import (
    Problem,
    make_model,
    make_net,
    make_random_problem,
    make_random_tensors,
)

import mnistlm
from mnistlm import InputError
from mnistlm.compression.channel_removal import remove_dead_channels, split_by_input_channel
from mnistlm.compression.pruning import CRITERIA, Pruner, count_nonzero_connections
from mnistlm.datasets import ClassificationSplit
from mnistlm.models.model import is_weight
from mnistlm.models.serialization import model_to_bytes


@pytest.fixture
def recogniser(trained_run_directory):
    return mnistlm.load(trained_run_directory, threads=1)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("seed", [3, 6, 9, 10, 16, 20])
def test_pruning_reaches_sparsity_on_random_graphs(seed, criterion):
    model, problem = make_random_model(seed)
    data = ClassificationSplit(problem.images, problem.labels)
    pruner = Pruner(0.3, criterion, rounds=1, epochs=0, validation=5)
    pruned, (initial, final) = pruner.prune_model(model, data, 1, lambda result: None)
    assert pruned.nonzero_parameter_count <= 0.7 * model.nonzero_parameter_count
    assert final.connections < initial.connections <= initial.computed_connections


@pytest.mark.parametrize("structured", [False, True])
def test_pruned_weights_stay_zero_in_finetuning(recogniser, digits_npz_path, tmp_path, structured):
    rounds = []
    pruned = recogniser.prune(
        0.6, digits_npz_path, rounds=2, epochs=3, structured=structured, on_round=rounds.append
    )
    assert 0.6 <= rounds[-1].sparsity < 0.7
    assert pruned.model.nonzero_parameter_count == rounds[-1].nonzero_parameters
    assert rounds[-1].errors_after < 0.2 * rounds[-1].patterns
    if structured:
        assert pruned.model.net.connection_count < 0.8 * recogniser.model.net.connection_count
    path = tmp_path / "pruned.safetensors"
    pruned.save(path)
    finetuned_tensors = mnistlm.train(start_from=path, data=digits_npz_path, epochs=1).tensors
    for name in filter(is_weight, finetuned_tensors):
        assert ((finetuned_tensors[name] == 0) == (pruned.model.tensors[name] == 0)).all()


def make_mobile_problem():
    """An inverted residual block with squeeze-and-excitation, a concat, and a grouped layer."""
    pointwise = {"type": "conv", "kernel": 1, "bias": False}
    spatial = {"type": "conv", "kernel": 3, "padding": "same"}
    layers = [
        spatial | {"name": "stem", "maps": 6},
        pointwise | {"name": "expand", "maps": 24, "activation": "relu6"},
        spatial | {"name": "depthwise", "maps": 24, "groups": 24, "bias": False},
        {"type": "global-average-pool"},
        {"name": "gate", "type": "dense", "units": 24, "activation": "logistic"},
        {"type": "multiply", "inputs": ["depthwise", "gate"]},
        pointwise | {"name": "project", "maps": 6, "activation": "silu"},
        {"name": "both", "type": "concat", "inputs": ["stem", "project"]},
        spatial | {"name": "grouped", "maps": 8, "groups": 4},
        {"type": "global-average-pool"},
        {"name": "out", "type": "dense", "units": 3},
    ]
    net = make_net({"input": {"size": 8}, "layers": layers})
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (40, 8, 8), np.uint8)
    return Problem(net, make_random_tensors(rng, net.masks), images, rng.integers(0, 3, 40))


def test_channel_removal_crosses_depthwise_multiply_and_concat():
    problem = make_mobile_problem()
    tensors = problem.tensors
    tensors["depthwise.weight"][:5] = 0  # these channels are zero, even after the gate
    tensors["gate.weight"][:, 5:8] = tensors["project.weight"][:, :8] = 0
    tensors["out.weight"][:, 6:] = 0  # the last group, which reads half of "project"
    model = make_model(problem)
    shrunk = remove_dead_channels(model)
    channel_counts = {node.name: node.shape[0] for node in shrunk.net.nodes}
    expected = {"expand": 16, "depthwise": 16, "gate": 16, "project": 3, "both": 9, "grouped": 6}
    assert channel_counts.items() >= expected.items()
    scores = shrunk.predict_scores(problem.images, 1)
    np.testing.assert_allclose(scores, model.predict_scores(problem.images, 1), 1e-4, 1e-6)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_structured_pruning_shrinks_depthwise_layer(criterion):
    problem = make_mobile_problem()
    data = ClassificationSplit(problem.images, problem.labels)
    model = make_model(problem)
    pruner = Pruner(0.7, criterion, structured=True, rounds=2, epochs=1, validation=5)
    pruned, _ = pruner.prune_model(model, data, 1, lambda result: None)
    assert pruned.nonzero_parameter_count <= 0.3 * model.nonzero_parameter_count
    assert pruned.net.nodes_by_name["depthwise"].shape[0] < 24


def test_zero_weights_are_subtracted_from_connection_count(recogniser):
    model = recogniser.model
    model.tensors["C1.weight"][0, 0, 0, :2] = 0
    model.tensors["F3.weight"][0, :3] = 0
    assert count_nonzero_connections(model) == model.net.connection_count - 2 * 13 * 13 - 3


@pytest.mark.parametrize(("sparsity", "structured"), [(0.8, False), (0.4, True)])
def test_obs_outperforms_other_criteria(recogniser, digits_npz_path, sparsity, structured):
    options = {"rounds": 2, "epochs": 0, "structured": structured}
    losses = {}
    for criterion in CRITERIA:
        pruned = recogniser.prune(sparsity, digits_npz_path, criterion=criterion, **options)
        losses[criterion] = pruned.evaluate(digits_npz_path).loss
    assert losses["obs"] < min(losses["obd"], losses["magnitude"]) < losses["random"]


def test_obd_outperforms_magnitude_without_retraining(recogniser, digits_npz_path):
    obd, magnitude = (
        recogniser.prune(0.7, digits_npz_path, criterion=criterion, rounds=1, epochs=0)
        for criterion in ("obd", "magnitude")
    )
    assert obd.evaluate(digits_npz_path).loss < magnitude.evaluate(digits_npz_path).loss


@pytest.mark.parametrize(("sparsity", "structured"), [(0.8, False), (0.4, True)])
def test_pruning_is_independent_of_thread_count(
    trained_run_directory, digits_npz_path, sparsity, structured
):
    options = {"rounds": 2, "epochs": 0, "structured": structured}
    first, second = (
        mnistlm.load(trained_run_directory, threads=threads).prune(
            sparsity, digits_npz_path, **options
        )
        for threads in (1, 3)
    )
    assert model_to_bytes(first.model) == model_to_bytes(second.model)


@pytest.mark.parametrize("structured", [False, True])
def test_unreachable_sparsity_error_gives_minimum(recogniser, digits_npz_path, structured):
    options = {"criterion": "magnitude", "rounds": 1, "epochs": 0, "structured": structured}
    with pytest.raises(InputError, match=r"at least \d+ remain"):
        recogniser.prune(0.9999, digits_npz_path, **options)


@pytest.mark.parametrize(("name", "value"), [("rounds", 0), ("epochs", -1), ("seed", -1)])
def test_invalid_option_error_names_value(name, value):
    with pytest.raises(InputError, match=f"{name} must be .* got {value}"):
        Pruner(0.5, **{name: value})


def test_pruning_without_shrink_keeps_spec(recogniser, digits_npz_path):
    options = {"criterion": "magnitude", "rounds": 1, "epochs": 0, "structured": True}
    pruned = recogniser.prune(0.6, digits_npz_path, shrink=False, **options).model
    assert pruned.net.spec == recogniser.model.net.spec
    assert pruned.nonzero_parameter_count <= 0.4 * recogniser.model.nonzero_parameter_count


def test_rounds_are_scored_on_holdout(recogniser, mnist, caplog):
    model = recogniser.model
    train_set = ClassificationSplit(mnist.images[:600], mnist.labels[:600])
    holdout = ClassificationSplit(mnist.images[-300:], mnist.labels[-300:])
    pruner = Pruner(0.3, criterion="magnitude", rounds=1, epochs=0)
    _, rounds = pruner.prune_model(model, train_set, 1, lambda result: None, holdout)
    predictions = model.predict_scores(holdout.images, 1).argmax(axis=1)
    assert rounds[0].patterns == 300
    assert rounds[0].errors_after == (predictions != holdout.labels).sum()
    assert "optimistic" not in caplog.text


def test_scoring_on_training_samples_warns(recogniser, mnist, caplog):
    train_set = ClassificationSplit(mnist.images[:600], mnist.labels[:600])
    pruner = Pruner(0.3, criterion="magnitude", rounds=1, epochs=0)
    _, rounds = pruner.prune_model(recogniser.model, train_set, 1, lambda result: None)
    assert rounds[0].patterns == 50
    assert "optimistic" in caplog.text


def test_removing_dead_channels_preserves_scores():
    shrunk_count = 0
    for seed in range(60):
        problem = make_random_problem(seed)
        rng = np.random.default_rng(seed)
        for node in problem.net.nodes:
            if node.is_matrix:
                weights = split_by_input_channel(problem.tensors[f"{node.name}.weight"], node)
                weights[rng.random(weights.shape[0]) < 0.3] = 0
                weights[:, rng.random(weights.shape[1]) < 0.3] = 0
        model = make_model(problem)
        shrunk = remove_dead_channels(model)
        shrunk_count += shrunk.net.parameter_count < model.net.parameter_count
        scores = shrunk.predict_scores(problem.images, 1)
        np.testing.assert_allclose(scores, model.predict_scores(problem.images, 1), 1e-3, 1e-5)
    assert shrunk_count > 30
