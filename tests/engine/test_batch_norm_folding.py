"""At every batch size, folding batch normalization gives the network that was trained."""

import numpy as np
import pytest
from helpers.random_networks import are_weights_identical, make_random_tensors

import mnistlm
from mnistlm.engine import (
    OptimizerConfig,
    Samples,
    SessionState,
    StepParameters,
    TrainingSession,
    get_training_masks,
    training_session,
)
from mnistlm.engine.training_session import FoldComparison
from mnistlm.spec import load_net

SAMPLE_COUNT = 641  # the last batch has one sample at batch sizes 2, 5 and 32


@pytest.fixture(scope="module")
def dataset_path(mnist, tmp_path_factory):
    """A dataset whose test split is its training split."""
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    images = mnist.images[:SAMPLE_COUNT]
    labels = mnist.labels[:SAMPLE_COUNT]
    np.savez(path, x_train=images, y_train=labels, x_test=images, y_test=labels)
    return path


def count_errors(dataset_path, batch_size):
    """Train `tiny`. Return its errors in the last epoch, and the saved model's on the same set."""
    settings = {"train.batch_size": batch_size, "distort.severity": 0}
    model = mnistlm.train("tiny", data=dataset_path, epochs=3, settings=settings, threads=1)
    last_epoch = model.outcome.history[-1]
    assert last_epoch.patterns == last_epoch.held_patterns == SAMPLE_COUNT
    return last_epoch.errors, model.outcome.test_errors


def open_session(batch_size, threads=1):
    net = load_net("tiny")
    masks = get_training_masks(net)
    session = TrainingSession(net, (28, 28), batch_size, OptimizerConfig(), threads)
    session.load_state(SessionState(make_random_tensors(np.random.default_rng(0), masks)))
    session.set_step_sizes(masks)
    return session


def train_one_pass(session, samples, batch_size):
    zeros = np.zeros(-(-len(samples) // batch_size))
    session.train_batches(samples, StepParameters(zeros + 0.01 * batch_size, zeros, zeros, None, 0))


@pytest.mark.parametrize("batch_size", [1, 2, 3, 5, 17, 32])
def test_saved_model_is_as_accurate_as_in_training(dataset_path, batch_size):
    training_errors, saved_errors = count_errors(dataset_path, batch_size)
    assert training_errors < 0.1 * SAMPLE_COUNT
    assert saved_errors <= training_errors + 0.01 * SAMPLE_COUNT


def test_saved_model_is_worse_without_block_padding(dataset_path, monkeypatch):
    """The control: with its own statistics, a batch of one is instance normalization."""
    monkeypatch.setattr(training_session, "needs_padded_blocks", lambda net, batch_size: False)
    training_errors, saved_errors = count_errors(dataset_path, batch_size=1)
    assert saved_errors > training_errors + 0.03 * SAMPLE_COUNT


def test_padded_blocks_do_not_depend_on_thread_count(mnist):
    samples = Samples.from_arrays(mnist.images[:50], mnist.labels[:50])
    sessions = [open_session(batch_size=3, threads=threads) for threads in (1, 3)]
    for session in sessions:
        train_one_pass(session, samples, batch_size=3)
    assert are_weights_identical(*(session.get_weights() for session in sessions))


def test_compare_folded_detects_wrong_statistics(mnist):
    samples = Samples.from_arrays(mnist.images[:1000], mnist.labels[:1000])
    session = open_session(batch_size=5)
    train_one_pass(session, samples, batch_size=5)

    session.fold_batch_norm(samples, severity=0.0)
    weights = session.get_weights()
    assert not session.compare_folded(samples, severity=0.0).is_mismatch
    assert are_weights_identical(session.get_weights(), weights)

    inverted = Samples.from_arrays(255 - samples.images, samples.labels)
    session.fold_batch_norm(inverted, severity=0.0)
    assert session.compare_folded(samples, severity=0.0).is_mismatch


@pytest.mark.parametrize(
    ("sample_count", "training_errors", "folded_errors", "is_mismatch"),
    [(1000, 19, 169, True), (1000, 19, 35, False), (1000, 850, 900, False), (16, 0, 3, False)],
)
def test_fold_mismatch_allows_for_noise(sample_count, training_errors, folded_errors, is_mismatch):
    assert FoldComparison(sample_count, training_errors, folded_errors).is_mismatch == is_mismatch
