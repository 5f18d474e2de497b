"""Loading whole datasets: MNIST, arrays in memory, classes and preprocessing."""

import subprocess
import sys

import msgspec
import numpy as np
import pytest
from helpers.dataset_files import IMAGES, LABELS, encode_png, load_files, make_image_files
from helpers.datasets import (
    DIGITS,
    get_mnist_samples,
    load_for_mnist_model,
    load_training_dataset,
    preprocess_array,
)
from PIL import Image

from mnistlm import InputError
from mnistlm.datasets import ModelInputSpec, diagnostics
from mnistlm.datasets.splits import MNIST_FINGERPRINT, compute_fingerprint
from mnistlm.imaging import MNIST_CONFIG, PreprocessConfig
from mnistlm.imaging.measurements import is_normalized
from mnistlm.imaging.preprocess import is_preprocessed


def assert_split_equals(split, images, labels):
    assert (split.images.dtype, split.labels.dtype) == (np.uint8, np.int32)
    assert split.images.flags.c_contiguous
    assert split.images.flags.writeable
    np.testing.assert_array_equal(split.images, images)
    np.testing.assert_array_equal(split.labels, labels)


def test_bundled_mnist_is_complete_and_preprocessed():
    dataset = load_training_dataset(None)
    assert (dataset.classes, dataset.preparation, dataset.diagnostics) == (DIGITS, MNIST_CONFIG, ())
    assert dataset.description.splits == {"train": 60_000, "test": 10_000}
    for split in (dataset.train, dataset.test):
        assert preprocess_array(split.images, MNIST_CONFIG) is split.images
        assert is_normalized(split.images, MNIST_CONFIG.normalization).all()
    assert all(is_preprocessed(image, MNIST_CONFIG) for image in dataset.test.images)
    assert compute_fingerprint(dataset.train, dataset.test) == MNIST_FINGERPRINT


def test_loading_mnist_imports_no_heavy_package():
    code = (
        "import sys, mnistlm; mnistlm.inspect(); "
        "print({'numba', 'scipy', 'PIL', 'bs4'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: images,
        lambda images: images[..., None],
        lambda images: images[:, None],
        lambda images: images.reshape(-1, 784),
        lambda images: np.repeat(images[..., None], 3, axis=3),
        lambda images: np.asfortranarray(images.astype(np.int64)),
        lambda images: images.astype(np.float32) / 255,
        lambda images: images / 127.5 - 1,
        lambda images: images.astype(np.uint16) * 257,
        lambda images: 255 - images,
    ],
)
def test_arrays_load_in_any_shape_and_range(tmp_path, convert):
    images, labels = get_mnist_samples()
    np.savez(tmp_path / "set.npz", x_train=convert(images), y_train=labels, x_test=[], y_test=[])
    assert_split_equals(load_for_mnist_model(tmp_path / "set.npz"), images, labels)
    assert_split_equals(load_for_mnist_model((convert(images), np.eye(10)[labels])), images, labels)
    np.testing.assert_array_equal(preprocess_array(convert(images), MNIST_CONFIG), images)
    np.testing.assert_array_equal(
        preprocess_array(convert(images[:1])[0], MNIST_CONFIG), images[:1]
    )


def test_pillow_images_load_as_dataset():
    dataset = load_training_dataset((list(map(Image.fromarray, IMAGES)), LABELS))
    np.testing.assert_array_equal(
        dataset.test.images, load_training_dataset((IMAGES, LABELS)).test.images
    )


def test_multi_hot_array_is_refused():
    labels = np.eye(10)[LABELS]
    labels[4] = 1
    with pytest.raises(InputError, match=r"row 5 has 10 labels\. Multi-label"):
        load_training_dataset((IMAGES, labels))


def test_class_that_model_lacks_is_refused():
    with pytest.raises(InputError, match="lacks: cat"):
        load_for_mnist_model((IMAGES[:2], np.array(["7", "cat"])))


def test_finetuning_appends_new_classes():
    data = (255 - IMAGES[:30], np.array(["x", "7", "+"] * 10))
    dataset = load_training_dataset(data, model_input=ModelInputSpec(MNIST_CONFIG, DIGITS))
    assert dataset.classes == (*DIGITS, "+", "x")
    assert sorted(dataset.test.labels) == [7, 10, 11]
    assert diagnostics.HoldoutCreated(3, 30) in dataset.diagnostics


def test_load_warns_about_spellings_of_one_class():
    labels = np.array(["zero", "Zero", "a", "A", "one"] * 18)
    dataset = load_training_dataset((IMAGES, labels))
    similar = [x for x in dataset.diagnostics if isinstance(x, diagnostics.SimilarClasses)]
    assert similar == [diagnostics.SimilarClasses("Zero", "zero")]


@pytest.mark.parametrize(("class_count", "is_expected"), [(3, False), (5, True)])
def test_load_warns_about_label_minus_one_beside_class_indices(class_count, is_expected):
    dataset = load_training_dataset((IMAGES, np.arange(len(IMAGES)) % class_count - 1))
    assert (diagnostics.NegativeLabel() in dataset.diagnostics) == is_expected


def test_load_warns_about_split_anomalies(tmp_path):
    files = make_image_files("{split}/{label}/{row}.png", test="val")
    files |= {
        "val/7/a.png": encode_png(0),
        "train/z/0.png": encode_png(1),
        "train/7/cut.png": encode_png(0)[:60],
    }
    dataset = load_files(tmp_path, files)
    assert dataset.test.name == "validation"
    assert diagnostics.MissingClasses("validation", ("5", "z")) in dataset.diagnostics
    assert diagnostics.SplitLeakage("validation", 1, 31) in dataset.diagnostics
    assert dataset.description.skipped[0].file.endswith("cut.png")
    assert "cut.png" in dataset.description.notes[0]


def make_blocks():
    rng = np.random.default_rng(0)
    images = np.zeros((30, 28, 28), np.uint8)
    for image in images:
        margin = rng.integers(2, 8)
        image[:, margin:-margin] = rng.integers(120, 256, (28, 28 - 2 * margin))
    return images


def resize_digits(side, count=30):
    return np.array([Image.fromarray(image).resize((side, side)) for image in IMAGES[:count]])


@pytest.mark.parametrize(
    ("make_images", "kind", "size"),
    [
        (lambda: IMAGES[:30], "writing", (28, 28)),
        (lambda: 255 - IMAGES[:30], "writing", (28, 28)),
        (lambda: resize_digits(16), "writing", (28, 28)),
        (lambda: resize_digits(48), "writing", (29, 29)),
        (lambda: 255 - resize_digits(100), "writing", (29, 29)),
        (make_blocks, "objects", (28, 28)),
        (lambda: np.random.default_rng(0).random((30, 12, 25)), "scenes", (12, 25)),
        (lambda: np.random.default_rng(0).random((30, 58, 40)), "scenes", (29, 20)),
    ],
)
def test_stored_config_reproduces_training_images(make_images, kind, size):
    images = make_images()
    dataset = load_training_dataset((images, np.arange(30) % 2))
    config = msgspec.json.decode(msgspec.json.encode(dataset.preparation), type=PreprocessConfig)
    assert (config, config.kind, config.size) == (dataset.preparation, kind, size)
    trained = np.concatenate([dataset.train.images, dataset.test.images])
    expected = {image.tobytes() for image in trained}
    assert {image.tobytes() for image in preprocess_array(images, config)} == expected
    assert {preprocess_array(image, config).tobytes() for image in images} == expected
    np.testing.assert_array_equal(preprocess_array(trained, config), trained)


def test_cleaning_keeps_shades_of_object():
    config = load_training_dataset((make_blocks(), np.arange(30) % 2), prepare="clean").preparation
    photo = np.full((300, 400), 250, np.uint8)
    photo[50:150, 100:200] = 20
    photo[150:250, 100:200] = 135
    image = preprocess_array(photo, config)[0]
    assert image.any(axis=1).all()
    assert image.any(axis=0).sum() == 14
    assert image[21, 14] / image[7, 14] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    "edit",
    [{"size": [0, 28]}, {"inner": [40, 20]}, {"kind": "x"}, {"pixel_range": [1, 1]}, {"extra": 1}],
)
def test_invalid_stored_config_is_refused(edit):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(msgspec.to_builtins(MNIST_CONFIG) | edit, PreprocessConfig)
