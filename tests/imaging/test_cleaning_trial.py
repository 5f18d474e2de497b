"""New datasets are cleaned only where a trial shows that it helps."""

import numpy as np
import pytest
from helpers.datasets import get_mnist_samples, load_training_dataset, write_class_directories
from PIL import Image, ImageDraw

from mnistlm.datasets import load_prediction_inputs
from mnistlm.imaging import cleaning_trial, config_selection
from mnistlm.imaging.cleaning_trial import find_leave_one_out_errors
from mnistlm.utils.sampling import MAX_CLASS_COUNT, interleave_classes


def write_scattered_digits(directory):
    """Small dark digits at random positions, which resizing reduces to a few pixels."""
    rng = np.random.default_rng(0)
    digits, labels = get_mnist_samples(120)
    images = np.full((len(digits), 120, 120), 240, np.uint8)
    for image, digit in zip(images, digits, strict=True):
        top, left = rng.integers(5, 87, 2)
        image[top : top + 28, left : left + 28] -= digit // 5 * 4
    write_class_directories(directory, images, labels)


def write_rings(directory):
    """The class is a ring's size, which cleaning removes. The images differ in width."""
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2
    images = []
    for label in labels:
        image = Image.new("L", (int(rng.integers(78, 83)), 80), 255)
        radius = rng.uniform(22, 28) if label else rng.uniform(10, 14)
        ImageDraw.Draw(image).circle((40, 40), radius, outline=0, width=round(radius / 4))
        images.append(np.asarray(image))
    write_class_directories(directory, images, labels)


def write_colored_disks(directory):
    """The class is a disk's color. Each has a bright digit on it, and so looks like writing."""
    rows, columns = np.indices((84, 84))
    disk = np.hypot(rows - 42, columns - 42)[..., None] < 36
    labels = np.arange(30) % 2
    colors = np.uint8([(120, 10, 10), (20, 30, 160)])[labels, None, None]
    highlights = get_mnist_samples(30)[0].repeat(3, axis=1).repeat(3, axis=2)[..., None]
    write_class_directories(directory, np.maximum(disk * colors, highlights), labels)


@pytest.mark.parametrize(
    ("write_dataset", "expected_mode", "expected_hint"),
    [
        (write_scattered_digits, "clean", "--prepare fit"),
        (write_rings, "fit", "--prepare clean"),
        (write_colored_disks, "fit", "--prepare clean"),
    ],
)
def test_default_matches_the_suitable_mode(tmp_path, write_dataset, expected_mode, expected_hint):
    write_dataset(tmp_path)
    dataset = load_training_dataset(tmp_path, (32, 32))
    explicit = load_training_dataset(tmp_path, (32, 32), prepare=expected_mode)
    np.testing.assert_array_equal(dataset.train.images, explicit.train.images)
    assert dataset.preparation.was_cleaned == (expected_mode == "clean")
    assert expected_hint in " ".join(dataset.description.notes)
    later_inputs = load_prediction_inputs(list(dataset.train.sources), dataset.preparation)
    np.testing.assert_array_equal(later_inputs.images, dataset.train.images)


def test_trial_skips_unreadable_file(tmp_path):
    write_scattered_digits(tmp_path)
    (tmp_path / "7" / "0.png").write_bytes(b"\x89PNG damaged")
    assert load_training_dataset(tmp_path).preparation.was_cleaned


def test_random_labels_do_not_select_cleaning(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (60, 40, 40), np.uint8)
    write_class_directories(tmp_path, images, rng.integers(3, size=60))
    assert not load_training_dataset(tmp_path).preparation.was_cleaned


def test_no_trial_runs_for_arrays_small_files_or_explicit_mode(tmp_path, monkeypatch):
    monkeypatch.setattr(config_selection, "run_cleaning_trial", pytest.fail)
    digits, labels = get_mnist_samples(40)
    large = digits.repeat(2, axis=1).repeat(2, axis=2)
    write_class_directories(tmp_path / "small", digits, labels)
    write_class_directories(tmp_path / "large", large, labels)
    assert not load_training_dataset((large, labels)).preparation.was_cleaned
    assert not load_training_dataset(tmp_path / "small").preparation.was_cleaned
    assert load_training_dataset(tmp_path / "large", prepare="clean").preparation.was_cleaned


def test_leave_one_out_errors_match_refitting():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=40) * 2
    features = rng.normal(size=(40, 5)) + labels[:, None] / 3
    squared_distances = ((features[:, None] - features) ** 2).sum(axis=2)
    kernel = np.exp(-squared_distances / squared_distances.mean())
    expected = []
    for index in range(40):
        others = np.arange(40) != index
        system = kernel[others][:, others] + cleaning_trial.RIDGE * np.eye(39)
        weights = np.linalg.solve(system, labels[others, None] == (0, 2, 4))
        expected.append(2 * (kernel[index, others] @ weights).argmax() != labels[index])
    assert 0 < sum(expected) < 40
    np.testing.assert_array_equal(find_leave_one_out_errors(features, labels), expected)


def test_interleaved_sample_is_balanced_over_largest_classes():
    labels = np.repeat(np.arange(30), np.arange(30) + 5)
    indices = interleave_classes(labels)
    assert len(set(indices)) == len(indices) == (labels >= 30 - MAX_CLASS_COUNT).sum()
    assert set(np.bincount(labels[indices[: 3 * MAX_CLASS_COUNT]])) == {0, 3}
