"""Batch normalization: its kernels against the float64 reference, and its use in training."""

import numpy as np
import pytest
from helpers.gradients import compute_gradient_sum
from helpers.random_networks import (
    Problem,
    are_weights_identical,
    assert_close,
    make_layer_problem,
    make_random_problem,
    make_random_tensors,
    train_model,
)
from helpers.reference import ReferenceNetwork

import mnistlm
from mnistlm import InputError
from mnistlm.compression.pruning import Pruner
from mnistlm.engine import (
    OptimizerConfig,
    SessionState,
    TrainingSession,
    get_training_masks,
    to_model_tensors,
)
from mnistlm.spec import apply_settings, load_net
from mnistlm.training.initialization import initialize_tensors

BATCH_NORM = {"train.batch_norm": True, "train.batch_size": 32}
BLOCK_SIZES = {3: [3], 16: [16], 21: [11, 10], 32: [16, 16]}  # by batch size
SEEDS = [
    seed
    for seed in range(36)
    if make_random_problem(seed, train={"batch_norm": True}).net.batch_norm_layers
]


def make_batch_norm_problem(seed, batch_size):
    """Return a problem of one batch, whose tensors include the shifts and gains."""
    train = {"batch_norm": True, "batch_size": batch_size}
    problem = make_random_problem(seed, batch_size, train=train)
    if seed % 2 and batch_size >= 16:  # the statistics of 3 values are ill-conditioned
        dense_names = [node.name for node in problem.net.nodes if node.layer_type == "dense"]
        settings = {f"layers.{name}.batch_norm": True for name in dense_names}
        problem.net = apply_settings(problem.net, settings)
    masks = get_training_masks(problem.net)
    problem.tensors = make_random_tensors(np.random.default_rng(seed), masks)
    return problem


def compute_reference_losses(problem, reference, weights):
    """Return each sample's loss, with statistics from the block that the sample is in."""
    sample_count = len(problem.labels)
    rng_keys = problem.samples.compute_rng_keys()
    blocks = np.split(np.arange(sample_count), np.cumsum(BLOCK_SIZES[sample_count])[:-1])
    return np.hstack(
        [
            reference.compute_batch_norm_losses(
                problem.images[block], problem.labels[block], rng_keys[block], weights
            )
            for block in blocks
        ]
    )


def test_random_nets_include_trainable_gains():
    nets = [make_batch_norm_problem(seed, 3).net for seed in SEEDS]
    assert sum(bool(net.batch_norm_gain_layers) for net in nets) > 5


@pytest.mark.parametrize("seed", SEEDS)
def test_losses_and_gradients_match_reference(seed):
    batch_size = list(BLOCK_SIZES)[seed % len(BLOCK_SIZES)]
    problem = make_batch_norm_problem(seed, batch_size)
    reference = problem.reference
    gradients, losses = compute_gradient_sum(problem, batch_size, training=True)
    expected_losses = compute_reference_losses(problem, reference, reference.weights)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-3, atol=1e-4)
    for name, mask in get_training_masks(problem.net).items():
        direction = np.random.default_rng(seed).normal(size=mask.shape) * mask
        step = np.zeros_like(reference.weights)
        step[reference.weight_indices[name]] = 1e-7 * direction
        above = compute_reference_losses(problem, reference, reference.weights + step)
        below = compute_reference_losses(problem, reference, reference.weights - step)
        expected = pytest.approx((above - below).sum() / 2e-7, rel=3e-3, abs=3e-3)
        assert (gradients[name] * direction).sum() == expected, name


@pytest.mark.parametrize("seed", SEEDS)
def test_folded_net_matches_training_mode_on_same_block(seed):
    problem = make_batch_norm_problem(seed, 16)
    samples = problem.samples
    reference = problem.reference
    expected = compute_reference_losses(problem, reference, reference.weights)
    session = TrainingSession(problem.net, problem.image_size, 16, OptimizerConfig(), 1)
    session.load_state(SessionState(problem.tensors))
    training_losses = session.evaluate_in_training_mode(samples, 0.0).losses
    np.testing.assert_allclose(training_losses, expected, rtol=1e-3, atol=1e-4)

    session.fold_batch_norm(samples, 0.0)
    folded = ReferenceNetwork(problem.net, to_model_tensors(problem.net, session.get_weights(), {}))
    rng_keys = samples.compute_rng_keys()
    folded_losses = list(map(folded.compute_sample_loss, problem.images, problem.labels, rng_keys))
    np.testing.assert_allclose(folded_losses, expected, rtol=2e-3, atol=2e-4)


def test_negative_gain_applies_before_max_pool():
    layers = [
        {"type": "conv", "maps": 3, "kernel": 3, "batch_norm": True},
        {"type": "max-pool", "kernel": 4},
    ]
    problem = make_layer_problem(0, (7, 7), layers, sample_count=16)
    problem.tensors |= {"conv1.gain": np.float32([1, -1, -2]), "conv1.shift": np.zeros(3)}
    reference = problem.reference
    _, losses = compute_gradient_sum(problem, 16, training=True)
    expected = compute_reference_losses(problem, reference, reference.weights)
    np.testing.assert_allclose(losses, expected, rtol=1e-3, atol=1e-4)


def test_layers_with_own_batch_norm_key_train_and_finetune(tmp_path, digits_npz_path):
    spec = {
        "layers": [
            {
                "type": "conv",
                "maps": 8,
                "kernel": 5,
                "stride": 3,
                "bias": False,
                "batch_norm": True,
            },
            {"type": "dense", "units": 32, "bias": False, "batch_norm": True},
            {"type": "dense", "units": 10},
        ],
        "train": {"epochs": 4, "batch_size": 32},
    }
    mnistlm.train(spec, data=digits_npz_path, threads=1).save(tmp_path / "base.safetensors")
    base = mnistlm.load(tmp_path / "base.safetensors")
    assert base.evaluate(digits_npz_path).errors < 100
    options = {"start_from": base, "data": digits_npz_path, "epochs": 1, "threads": 1}
    for finetune_spec in (None, spec):
        finetuned = mnistlm.train(finetune_spec, settings={"train.rate": 1e-12}, **options)
        assert_close(finetuned.tensors, base.tensors)
    with pytest.raises(InputError, match=r"layers\.conv1\.batch_norm cannot be true"):
        mnistlm.train(settings={"layers.conv1.batch_norm": True}, **options)


@pytest.mark.parametrize("optimizer", ["diagonal-lm", "sgd", "adam"])
def test_training_is_deterministic_and_saves_folded_net(
    small_spec_path, digits_npz_path, optimizer
):
    settings = BATCH_NORM | {"train.optimizer": optimizer}
    options = {"data": digits_npz_path, "epochs": 8, "settings": settings}
    model = mnistlm.train(small_spec_path, threads=1, **options)
    repeated = mnistlm.train(small_spec_path, threads=3, **options)
    assert are_weights_identical(model.tensors, repeated.tensors)
    assert model.tensors.keys() == load_net(small_spec_path).masks.keys()
    assert model.evaluate(digits_npz_path).errors == model.outcome.test_errors
    assert model.outcome.test_errors < 50


def test_training_fits_fewer_samples_than_one_block(mnist):
    data = mnist.images[:5], mnist.labels[:5]
    model = mnistlm.train("fast", data=data, epochs=60, settings=BATCH_NORM)
    assert model.outcome.test_errors == 0


def test_constant_channels_keep_weights_bounded(small_spec_path, caplog):
    net = load_net(small_spec_path, BATCH_NORM | {"train.epochs": 30})
    images = np.zeros((20, 28, 28), np.uint8)
    model = train_model(Problem(net, initialize_tensors(net), images, np.arange(20) % 10), 1)
    assert "diverged" not in caplog.text
    assert np.abs(model.tensors["C1.weight"]).max() < 2


def test_further_training_starts_from_folded_net(small_spec_path, digits_npz_path, mnist):
    base = mnistlm.train(small_spec_path, data=digits_npz_path, settings=BATCH_NORM)
    settings = {"train.rate": 1e-12, "train.batch_size": 5}
    finetuned = mnistlm.train(start_from=base, data=digits_npz_path, epochs=1, settings=settings)
    assert_close(finetuned.tensors, base.tensors)
    with pytest.raises(InputError, match="fine-tun"):
        mnistlm.train(start_from=base, data=digits_npz_path, settings=BATCH_NORM)

    data = mnist.take(np.arange(2000))
    _, rounds = Pruner(0.3, rounds=1, epochs=1).prune_model(base.model, data, 2, lambda _: None)
    assert rounds[1].errors_after <= rounds[0].errors_after + 5


@pytest.mark.parametrize("batch_size", [1, 5, 20])
def test_training_converges_at_any_batch_size(small_spec_path, digits_npz_path, batch_size):
    settings = BATCH_NORM | {"train.batch_size": batch_size}
    assert load_net(small_spec_path, settings).batch_norm_layers == ["C1", "C2"]
    model = mnistlm.train(small_spec_path, data=digits_npz_path, settings=settings)
    assert model.outcome.test_errors < 100


def test_sample_skipping_normalizes_like_training(small_spec_path, digits_npz_path):
    def get_second_epoch_loss(skip):
        settings = BATCH_NORM | {"train.skip": skip, "train.weight_decay": 0.02}
        model = mnistlm.train(small_spec_path, data=digits_npz_path, settings=settings)
        return model.outcome.history[1].loss

    assert get_second_epoch_loss(1e-9) == pytest.approx(get_second_epoch_loss(0), rel=0.35)


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 5 > 2])
def test_rbf_output_after_batch_norm_causes_no_rollback(seed):
    problem = make_random_problem(seed, 64, train={"batch_norm": True, "epochs": 2})
    assert problem.net.nodes[-1].layer_type == "rbf"
    problem.tensors = initialize_tensors(problem.net)
    assert not train_model(problem, threads=2).rollbacks
