"""Training with "kronecker-lm": its recipe, its state, and the nets that it has to handle."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.random_networks import make_ctc_problem, make_model, make_random_problem

from mnistlm import InputError
from mnistlm.datasets import ClassificationSplit
from mnistlm.spec import apply_settings, load_net
from mnistlm.spec.lint import find_ineffective_settings
from mnistlm.training.finetune import build_finetune_network
from mnistlm.training.hessian_worker import get_estimate_schedule
from mnistlm.training.initialization import initialize_tensors
from mnistlm.training.loop import fit
from mnistlm.training.lr_schedule import LrSchedule
from mnistlm.training.run_summary import check_thread_use
from mnistlm.training.trainer import Trainer

DEFAULT_RATE = 0.02
KRONECKER = {"train.optimizer": "kronecker-lm"}


def make_small_problem(seed, **train):
    train = {"optimizer": "kronecker-lm", "epochs": 30, "batch_size": 64, "warmup": 0.1, **train}
    return make_random_problem(seed, 64, train=train, distort={"severity": 0})


def fit_problem(problem, model=None):
    return fit(model or make_model(problem), ClassificationSplit(problem.images, problem.labels))


def test_preset_takes_default_recipe_of_kronecker_lm():
    net = load_net("fashion", KRONECKER)
    assert net.spec.train.rate == DEFAULT_RATE
    assert net.spec.train.warmup == 0.1
    assert (net.spec.hessian.patterns, net.spec.hessian.per_epoch) == (256, 4)
    assert net.spec.uses_centering
    assert not net.spec.max_step
    assert find_ineffective_settings(net) == []


def test_kronecker_preset_takes_default_recipe_of_diagonal_lm():
    net = load_net("resnet", {"train.optimizer": "diagonal-lm", "train.batch_size": 64})
    assert net.spec.train.rate == 0.001
    assert net.spec.hessian.damping == "auto"
    assert find_ineffective_settings(net) == []


def test_asynchronous_training_is_rejected():
    with pytest.raises(InputError, match=r"requires train\.asynchronous=false"):
        load_net("fast", KRONECKER | {"train.asynchronous": True})


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"hessian.factors": False}, "hessian.factors"),
        (KRONECKER | {"hessian.damping": 0.1}, "hessian.damping"),
        (
            KRONECKER | {"hessian.factors": False, "hessian.factor_damping": 1},
            "hessian.factor_damping",
        ),
    ],
)
def test_key_of_other_optimizer_is_reported_as_ineffective(settings, key):
    (diagnostic,) = find_ineffective_settings(load_net("default", settings))
    assert diagnostic.keys == (key,)


@pytest.mark.parametrize(("sample_count", "expected"), [(500, 1), (10_000, 2), (60_000, 4)])
def test_small_dataset_gets_fewer_estimates(sample_count, expected):
    schedule = LrSchedule(load_net("default", KRONECKER).spec, sample_count)
    assert len(get_estimate_schedule(schedule, 1, limit_cost=True).sample_counts) == expected


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_loss_falls_on_random_net(seed, batch_norm):
    model, history = fit_problem(make_small_problem(seed, batch_norm=batch_norm))
    assert history[-1].loss < history[0].loss
    assert not model.rollbacks


def test_factors_lower_loss_below_control(mnist):
    split = ClassificationSplit(mnist.images[:2000], mnist.labels[:2000])
    problem = make_small_problem(0)
    losses = []
    for factors in (True, False):
        net = load_net("default", KRONECKER | {"train.epochs": 2, "hessian.factors": factors})
        problem = replace(problem, net=net, tensors=initialize_tensors(net), images=split.images)
        losses.append(fit(make_model(problem), split, split).history[-1].held_loss)
    assert losses[0] < losses[1]


def test_step_norm_is_rate_times_initial_norm():
    """With rows of equal norm, one step removes 6% of the rate, and moves by the rate."""
    problem = make_small_problem(0, epochs=1, warmup=0, schedule="constant", rate=0.01)
    weight = np.sign(problem.tensors["out.weight"])
    problem.tensors["out.weight"] = weight
    step = fit_problem(problem).model.tensors["out.weight"] - (1 - 0.06 * 0.01) * weight
    assert np.linalg.norm(step) == pytest.approx(0.01 * np.linalg.norm(weight), rel=1e-3)


def test_zero_weights_can_learn():
    problem = make_small_problem(0)
    problem.tensors["out.weight"][:] = 0
    assert fit_problem(problem).model.tensors["out.weight"].any()


@pytest.mark.parametrize("seed", [1, 2])
def test_pruned_weights_stay_zero(seed):
    problem = make_small_problem(seed, epochs=3)
    rng = np.random.default_rng(seed)
    for tensor in problem.tensors.values():
        tensor *= rng.random(tensor.shape) < 0.5
    trained = fit_problem(problem, replace(make_model(problem), is_pruned=True)).model.tensors
    for name in filter(lambda name: name.endswith("weight"), trained):
        np.testing.assert_array_equal(trained[name] != 0, problem.tensors[name] != 0)


@pytest.mark.parametrize("seed", [1, 2])
def test_frozen_layer_is_unchanged(seed):
    problem = make_small_problem(seed, epochs=2)
    for node in filter(lambda node: node.tensor_shapes, problem.net.nodes):
        net = apply_settings(problem.net, {f"layers.{node.name}.frozen": True})
        trained = fit_problem(replace(problem, net=net)).model.tensors
        for name in node.tensor_shapes:
            np.testing.assert_array_equal(trained[name], problem.tensors[name])


def test_finetuning_takes_rate_of_its_own_optimizer():
    problem = make_random_problem(0)
    diagonal_model = make_model(problem)
    kronecker_net = build_finetune_network(diagonal_model, KRONECKER)
    assert kronecker_net.spec.train.rate == DEFAULT_RATE
    kronecker_model = replace(diagonal_model, net=kronecker_net)
    assert (
        build_finetune_network(kronecker_model, {}).spec.train.rate == kronecker_net.spec.train.rate
    )
    back = build_finetune_network(kronecker_model, {"train.optimizer": "diagonal-lm"})
    assert back.spec.train.rate == diagonal_model.net.spec.train.rate
    explicit = build_finetune_network(kronecker_model, {"train.rate": 0.5})
    assert explicit.spec.train.rate == 0.5


def test_ctc_finetuning_keeps_rate_without_batch_norm():
    problem = make_ctc_problem(0, train={"optimizer": "kronecker-lm", "batch_norm": True})
    net = build_finetune_network(make_model(problem), {})
    assert net.spec.train.rate == DEFAULT_RATE


@pytest.mark.parametrize(("threads", "expected_batch_size"), [(4, None), (16, 256), (64, None)])
def test_note_names_batch_size_that_uses_all_threads(threads, expected_batch_size):
    """With batch normalization a block is 16 samples. 64 blocks would exceed the dataset."""
    layers = [{"type": "conv", "maps": 2, "kernel": 3}, {"type": "dense", "units": 12}]
    problem = make_random_problem(0, 300)
    values = {"input": {"size": list(problem.image_size)}, "layers": layers}
    net = load_net(values, {"train.batch_norm": True, "train.balance": False})
    model = make_model(replace(problem, net=net, tensors=initialize_tensors(net)))
    note = check_thread_use(
        Trainer(model, ClassificationSplit(problem.images, problem.labels), threads)
    )
    assert getattr(note, "sufficient_batch_size", None) == expected_batch_size
