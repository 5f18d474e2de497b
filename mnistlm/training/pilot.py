"""Measuring whether a spec's distortions suit a dataset, when the user did not write them.

A small network is trained on a sample of the training set, with and without the distortions, and
the two are compared on other training samples. It makes many passes over few samples, as a long
run does over all of them: a single pass would understate the benefit of any augmentation. The
comparison is of losses, which vary far less than error counts do on a small set.
"""

from collections.abc import Collection
from math import prod

import numpy as np
from msgspec.structs import asdict

from mnistlm.datasets import BUNDLED, ClassificationSplit, Dataset
from mnistlm.errors import InputError
from mnistlm.imaging import MNIST_CONFIG, PreprocessConfig
from mnistlm.imaging.dataset_statistics import select_sample_indices
from mnistlm.imaging.measurements import is_normalized
from mnistlm.models import Model
from mnistlm.spec import Net, apply_settings, load_net
from mnistlm.spec.loader import spec_to_dict
from mnistlm.training.initialization import initialize_tensors
from mnistlm.training.lr_schedule import compute_epoch_count
from mnistlm.training.tasks import get_task
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.sampling import interleave_classes

# The pilot network. Its seed is fixed, so that runs with different seeds make the same choice.
PILOT_PRESET = "fast"
PILOT_SETTINGS = {
    "train.epochs": 1,  # over repeated samples, which saves the overhead of each epoch
    "train.balance": False,
    "train.precision": "float32",
    "hessian.patterns": 100,
    "hessian.per_epoch": 4,
    "distort.european_ones": 0,
    "distort.clean_epochs": 0,
}
POOLED_SIDE = 32  # pixels; an input of at least twice this is average-pooled after distortion
# For an input that is smaller than the preset's kernels.
DENSE_LAYERS = [
    {"name": "hidden", "type": "dense", "units": 128},
    {"name": "out", "type": "dense", "units": 10, "activation": "linear"},
]
# These keys do not say how images are distorted, so writing one does not rule out the pilot.
UNRELATED_KEYS = {"distort.european_ones", "distort.fade", "distort.clean_epochs"}

# The budget for each of the two variants. Cost is counted in connections, never by a clock.
COST_PER_PIXEL = 240  # of distorting and loading one input value
BASE_PRESENTATION_COUNT = 12_000  # samples shown to the network, counting repeats
MAX_BASE_COST = 8e9  # about half a second on one core
MAX_RUN_FRACTION = 0.03  # of the real run's cost, if that allows more
MAX_PRESENTATION_COUNT = 48_000
MAX_PRESENTED_BYTES = 256 << 20
MIN_PRESENTATION_COUNT = 1_000  # fewer would measure only noise, so the spec is followed

# Passes over the pilot's samples: as many as the real run has epochs, within these bounds. A small
# set gets more, since the presentations are fixed.
MIN_PASS_COUNT = 4
MAX_PASS_COUNT = 12
FOLD_COUNT = 3
MIN_SAMPLE_COUNT = 12  # with fewer, nothing can be measured, and the spec is followed
MAX_VALIDATION_COUNT = 2_000
MIN_PROBABILITY = 1e-4  # bounds one sample's loss, so that a few outliers cannot decide
TEMPERATURES = 2 ** np.linspace(-2, 3, 41)
# A small set gains most from distortions, and measures them worst. So the loss must rise by this
# many standard errors before they are turned off.
MIN_HARM_Z_SCORE = 1.0


class DistortionChoice(Diagnostic, frozen=True):
    """Whether the distortions are used, and the pilot's mean validation losses that decided it."""

    distorts: bool
    distorted_loss: float
    undistorted_loss: float

    def format_message(self) -> str:
        evidence = (
            f"a pilot run's loss was {self.distorted_loss:.4g} with them and "
            f"{self.undistorted_loss:.4g} without"
        )
        if self.distorts:
            return f"Distortions are on: {evidence}. --no-distort overrides."
        return f"Distortions do not suit this data, and are off: {evidence}. --distort overrides."


def select_distortion(
    net: Net, dataset: Dataset, user_keys: Collection[str], threads: int
) -> DistortionChoice | None:
    """Run the pilot for `net` on the training split, unless there is nothing to decide.

    `user_keys` are the dotted keys that the user wrote. The result does not depend on `threads`.
    """
    is_user_choice = any(key.startswith("distort") for key in set(user_keys) - UNRELATED_KEYS)
    if is_user_choice or net.is_ctc or not net.spec.distort.severity or _is_mnist_like(dataset):
        return None
    train_set, _ = get_task(net).split_train_validation(dataset)
    indices = interleave_classes(train_set.labels)
    classes, labels = np.unique(train_set.labels[indices], return_inverse=True)
    if len(indices) < MIN_SAMPLE_COUNT or len(classes) < 2:
        return None

    distorted_net = _build_pilot_network(net).with_class_count(len(classes))
    undistorted_net = apply_settings(distorted_net, {"distort.severity": 0})
    epoch_count = compute_epoch_count(net.spec, len(train_set.labels))
    run_cost = epoch_count * len(train_set.labels) * _estimate_cost(net)
    presentation_count = _compute_presentation_count(distorted_net, run_cost)
    if presentation_count < MIN_PRESENTATION_COUNT:
        return None
    pass_count = min(max(epoch_count, MIN_PASS_COUNT), MAX_PASS_COUNT)
    folds = _make_folds(labels, presentation_count // pass_count)

    def cross_validate(pilot_net: Net) -> np.ndarray:
        scores = []
        for train_rows, validation_rows in folds:
            rows = np.resize(train_rows, presentation_count // len(folds))
            images = train_set.images[indices[rows]]
            model = _train(pilot_net, dataset.preparation, images, labels[rows], threads)
            scores.append(model.predict_scores(train_set.images[indices[validation_rows]], threads))
        validation_labels = np.concatenate([labels[rows] for _, rows in folds])
        return compute_calibrated_losses(np.concatenate(scores), validation_labels)

    distorted_losses = cross_validate(distorted_net)
    undistorted_losses = cross_validate(undistorted_net)
    differences = distorted_losses - undistorted_losses
    standard_error = differences.std() / len(differences) ** 0.5
    return DistortionChoice(
        distorts=bool(differences.mean() <= MIN_HARM_Z_SCORE * standard_error),
        distorted_loss=float(distorted_losses.mean()),
        undistorted_loss=float(undistorted_losses.mean()),
    )


def compute_calibrated_losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the cross-entropies [N] of `probabilities` [N, C] at their best softmax temperature.

    Any augmentation makes a network less confident, which would otherwise pass for an improvement.
    """
    candidates = []
    for temperature in TEMPERATURES:
        weights = probabilities.astype(float).clip(MIN_PROBABILITY) ** (1 / temperature)
        candidates.append(np.log(weights.sum(axis=1) / weights[np.arange(len(labels)), labels]))
    return min(candidates, key=np.mean)


def _is_mnist_like(dataset: Dataset) -> bool:
    """Return whether the images are MNIST's or normalized as its are, which the presets suit."""
    config = dataset.preparation
    if dataset.description.source == BUNDLED or (config.was_cleaned and config.kind == "writing"):
        return True
    images = dataset.train.images
    if images.shape[1:] != MNIST_CONFIG.shape:
        return False
    assert MNIST_CONFIG.normalization
    sample = images[select_sample_indices(len(images))]
    return bool(is_normalized(sample, MNIST_CONFIG.normalization).all())


def _build_pilot_network(net: Net) -> Net:
    """Return a small network with the input and the distortions of `net`."""
    settings = {
        **{f"input.{key}": value for key, value in asdict(net.spec.input).items()},
        **{f"distort.{key}": value for key, value in asdict(net.spec.distort).items()},
        **PILOT_SETTINGS,
    }
    pool_side = min(net.input_size) // POOLED_SIDE
    if pool_side > 1:
        pool = {"name": "pool", "type": "average-pool", "kernel": pool_side}
        settings["layers"] = [pool, *spec_to_dict(load_net(PILOT_PRESET).spec)["layers"]]
    try:
        return load_net(PILOT_PRESET, settings)
    except InputError:
        return load_net(PILOT_PRESET, settings | {"layers": DENSE_LAYERS})


def _compute_presentation_count(pilot_net: Net, run_cost: int) -> int:
    """Return how many samples each variant is shown, before a run of `run_cost` connections."""
    sample_cost = _estimate_cost(pilot_net)
    base_count = min(BASE_PRESENTATION_COUNT, MAX_BASE_COST / sample_cost)
    count = max(base_count, MAX_RUN_FRACTION * run_cost / sample_cost)
    max_count = MAX_PRESENTED_BYTES / _count_input_values(pilot_net)
    return int(min(count, max_count, MAX_PRESENTATION_COUNT))


def _estimate_cost(net: Net) -> int:
    """Return the cost of training on one sample, in connections."""
    return net.connection_count + COST_PER_PIXEL * _count_input_values(net)


def _count_input_values(net: Net) -> int:
    return net.channels * prod(net.input_size)


def _make_folds(labels: np.ndarray, max_train_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (train rows, validation rows) of `labels` [N] for some of the stratified folds.

    There are as many folds as fit in `max_train_count` training rows together, and at least one.
    """
    fold_indices = np.empty(len(labels), int)
    fold_indices[np.argsort(labels, kind="stable")] = np.arange(len(labels)) % FOLD_COUNT
    train_count = np.count_nonzero(fold_indices)
    fold_count = np.clip(max_train_count // train_count, 1, FOLD_COUNT)
    return [
        (
            np.flatnonzero(fold_indices != fold)[:max_train_count],
            np.flatnonzero(fold_indices == fold)[: min(MAX_VALIDATION_COUNT, 2 * max_train_count)],
        )
        for fold in range(fold_count)
    ]


def _train(
    net: Net, config: PreprocessConfig, images: np.ndarray, labels: np.ndarray, threads: int
) -> Model:
    from mnistlm.training.loop import fit  # `inspect` needs it only if a pilot runs

    class_names = tuple(map(str, range(net.class_count)))
    model = Model(net, initialize_tensors(net), class_names, config)
    train_set = ClassificationSplit(images, labels.astype(np.int32))
    return fit(model, train_set, threads=threads, quiet=True).model
