"""The network gets what the user gave, in training and in every later use."""

import numpy as np
import pytest
from helpers.datasets import (
    compute_similarity,
    get_mnist_samples,
    load_training_dataset,
    preprocess_array,
    write_class_directories,
)
from helpers.images import preprocess_file
from PIL import Image

import mnistlm
from mnistlm import InputError

LABELS = np.arange(40) % 2


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def digits():
    return get_mnist_samples(len(LABELS))[0]


@pytest.fixture
def model(trained_run_directory):
    return mnistlm.load(trained_run_directory)


def test_array_of_model_size_keeps_its_noise(model, rng):
    images = get_mnist_samples(200)[0]
    noisy = images / 255 + rng.normal(0, 0.2, images.shape)
    np.testing.assert_array_equal(model.inputs(noisy).images, np.rint(255 * noisy.clip(0, 1)))


def test_array_of_model_size_is_recentered_only_on_request(model, digits):
    shifted = np.roll(digits, 4, axis=2)
    np.testing.assert_array_equal(model.inputs(shifted).images, shifted)
    inputs = model.inputs(shifted[:1], prepare="clean")
    assert compute_similarity(inputs.images[0], digits[0]) > 0.9
    assert "cleaned" in inputs.notes[0]


def test_hot_pixel_does_not_change_pixel_range(digits):
    images = digits.astype(np.uint16) * 16
    with_hot_pixel = images.copy()
    with_hot_pixel[3, 0, 0] = 65535
    for train_images in (images, with_hot_pixel):
        dataset = load_training_dataset((train_images, LABELS))
        assert dataset.preparation.pixel_range == (0, 4080)
        preprocessed = preprocess_array(with_hot_pixel, dataset.preparation)
        np.testing.assert_array_equal(preprocessed[4:], digits[4:])
    assert "1 of the 40 images was clipped" in " ".join(dataset.description.notes)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 60_000), ("f4", 1), ("f8", 255)])
def test_brightness_is_independent_of_batch(digits, dtype, white):
    brightness = np.where(LABELS, 1, 0.05)[:, None, None]
    images = (digits / 255 * white * brightness).astype(dtype)
    config = load_training_dataset((images, LABELS)).preparation
    batch = preprocess_array(images, config)
    assert batch[LABELS == 0].max() < 15
    assert batch[LABELS == 1].max() > 200
    one_by_one = np.concatenate([preprocess_array(image, config) for image in images])
    np.testing.assert_array_equal(one_by_one, batch)
    np.testing.assert_array_equal(preprocess_array(images[::2], config), batch[::2])


def test_16_bit_files_share_one_pixel_range(tmp_path, digits):
    images = digits * np.where(LABELS, 16, 2).astype(np.uint16)[:, None, None]
    write_class_directories(tmp_path, images, LABELS)
    dataset = load_training_dataset(tmp_path)
    assert dataset.preparation.pixel_range == (0, 4080)
    assert dataset.preparation.normalization is None
    assert dataset.train.images[dataset.train.labels == 0].max() == 32
    assert preprocess_file(tmp_path / "0" / "0.png", dataset.preparation).max() == 32


def test_explicit_pixel_range_is_recorded(rng):
    images = rng.integers(0, 256, (40, 28, 28), np.uint8)
    dataset = load_training_dataset((images, LABELS), pixel_range=(0, 51), prepare="none")
    expected = 5 * images.clip(0, 51)
    np.testing.assert_array_equal(preprocess_array(images, dataset.preparation), expected)


def test_unknown_pixel_range_is_rejected(rng):
    images = rng.integers(0, 256, (40, 28, 28), np.uint8)
    images[LABELS == 1] //= 2
    config = load_training_dataset((images, LABELS)).preparation
    with pytest.raises(InputError, match="--pixel-range"):
        preprocess_array((images - 128.0) / 50, config)


def test_files_are_not_recentered_if_position_is_the_class(tmp_path):
    images = np.zeros((40, 28, 28), np.uint8)
    images[LABELS == 0, 4:24, 5:7] = 255
    images[LABELS == 1, 4:24, 21:23] = 255
    config = load_training_dataset((images, LABELS)).preparation
    dimmed = images // 255 * 254
    write_class_directories(tmp_path, dimmed, LABELS)
    for index in (0, 1):
        path = tmp_path / str(index) / f"{index}.png"
        np.testing.assert_array_equal(preprocess_file(path, config), dimmed[index])


def test_each_kind_of_change_is_logged_once(model, digits, caplog):
    image = digits[0]
    red = np.stack([image, 0 * image, 0 * image], axis=2)
    for given, expected in (~image, "inverted"), (red, "to grey"), (image / 255, "range 0..1"):
        assert expected in " ".join(model.predict(given).notes)
        assert expected in caplog.text
    assert {record.levelname for record in caplog.records} == {"WARNING"}
    caplog.clear()
    assert model.predict(~digits).notes
    assert not model.predict(image).notes
    assert not caplog.text


def test_prepare_none_keeps_images_or_rejects_them(digits):
    large = np.array([Image.fromarray(~image).resize((56, 56)) for image in digits])
    with pytest.raises(InputError, match=r"do not fit.*input\.size"):
        load_training_dataset((large, LABELS), prepare="none")
    config = load_training_dataset((large, LABELS), (56, 56), prepare="none").preparation
    np.testing.assert_array_equal(preprocess_array(large, config), large)


def test_prepare_fit_records_no_normalization(digits):
    assert load_training_dataset((digits, LABELS)).preparation.normalization
    assert load_training_dataset((digits, LABELS), prepare="fit").preparation.normalization is None


def test_blank_image_gets_no_label(model, digits):
    black = np.zeros((28, 28), np.uint8)
    prediction = model.predict(np.stack([black, digits[0], ~black]))
    assert prediction.labels == [None, "7", None]
    assert prediction.blank.tolist() == [True, False, True]
    assert model.predict(black).indices.tolist() == [-1]


def test_image_of_two_digits_gets_no_label(model, digits):
    number = Image.fromarray(~np.hstack(digits[2:4, :, 3:-3])).resize((440, 280))
    prediction = model.predict(number)
    assert prediction.labels == [None]
    assert prediction.several.all()


def test_preset_follows_color_images_of_similar_size(tmp_path, rng):
    images = rng.integers(0, 128, (200, 32, 32, 3), np.uint8)
    labels = np.arange(200) % 3
    images[np.arange(200), ..., labels] += 100
    options = {"data": (images, labels), "distort": True}
    model = mnistlm.train("fast", epochs=3, out=tmp_path / "run", **options)
    assert model.tensors["C1.weight"].shape[1] == 3
    assert model.model.net.input_size == (32, 32)
    assert model.outcome.test_errors == 0
    Image.fromarray(images[1]).resize((90, 90)).save(tmp_path / "green.png")
    assert mnistlm.load(tmp_path / "run").predict(tmp_path / "green.png").labels == ["1"]
    assert model.hessian(images, method="gauss-newton").diagonal["C1.weight"].min() >= 0
    gray_model = mnistlm.train("fast", epochs=1, settings={"input.channels": 1}, **options)
    assert "colour to grey" in " ".join(gray_model.metadata.description.notes)
