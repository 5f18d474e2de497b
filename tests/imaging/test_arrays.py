"""Pillow images and tensors give the same results as files and arrays."""

import numpy as np
import pytest
from helpers.datasets import get_mnist_samples, load_training_dataset, write_class_directories
from PIL import ExifTags, Image

import mnistlm
from mnistlm import InputError
from mnistlm.imaging import MNIST_CONFIG, preprocess_in_memory
from mnistlm.imaging.arrays import to_array


def write_rotated_digits(directory, suffix):
    """Return the paths of enlarged digits that are stored sideways, and their labels."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    images, labels = get_mnist_samples(20)
    paths = [directory / f"{index:02}.{suffix}" for index in range(len(images))]
    for index, image in enumerate(images):
        enlarged = Image.fromarray(~image).resize((84, 90 + index))
        enlarged.rotate(90, expand=True).save(paths[index], exif=exif)
    return paths, labels


def to_palette_image(gray):
    """The palette is shuffled, so that its indices are not gray levels."""
    levels = np.random.default_rng(0).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(levels).astype(np.uint8)[gray])
    image.putpalette(levels.repeat(3).tobytes())
    return image


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_pillow_image_with_orientation_matches_its_file(tmp_path, trained_run_directory, suffix):
    model = mnistlm.load(trained_run_directory)
    paths, labels = write_rotated_digits(tmp_path, suffix)
    expected = model.predict(paths)
    assert (expected.indices == labels).sum() >= 17
    images = [Image.open(path) for path in paths]
    np.testing.assert_array_equal(model.predict(images).scores, expected.scores)
    np.testing.assert_array_equal(model.predict(images[0]).scores, expected.scores[:1])
    assert model.evaluate((images, labels)).errors == (expected.indices != labels).sum()


def test_palette_images_match_their_gray_levels(trained_run_directory):
    model = mnistlm.load(trained_run_directory)
    grays, labels = get_mnist_samples(100)
    images = [to_palette_image(gray) for gray in grays]
    np.testing.assert_array_equal(to_array(images)[..., 0], grays)
    np.testing.assert_array_equal(model.inputs(images).images, grays)
    assert model.evaluate((images, labels)).errors == model.evaluate((grays, labels)).errors


def test_training_on_pillow_images_matches_training_on_files(tmp_path):
    grays, labels = get_mnist_samples(100)
    write_class_directories(tmp_path, ~grays, labels)
    from_files = load_training_dataset(tmp_path)
    from_pillow = load_training_dataset(([to_palette_image(~gray) for gray in grays], labels))
    assert from_pillow.preparation.inverted
    assert from_pillow.preparation.shape == from_files.preparation.shape
    pillow_images, file_images = (
        {image.tobytes() for split in (dataset.train, dataset.test) for image in split.images}
        for dataset in (from_pillow, from_files)
    )
    assert pillow_images == file_images


def test_preprocessing_does_not_modify_pillow_image(tmp_path):
    Image.new("RGB", (2000, 2000), "white").save(tmp_path / "large.jpg")
    with Image.open(tmp_path / "large.jpg") as image:
        preprocess_in_memory(image, MNIST_CONFIG)
        assert image.size == (2000, 2000)


def test_truncated_pillow_image_is_rejected_by_position(tmp_path):
    intact = Image.fromarray(get_mnist_samples(1)[0][0])
    intact.save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:100])
    with Image.open(tmp_path / "a.png") as truncated, pytest.raises(InputError, match="image 2"):
        preprocess_in_memory([intact, truncated], MNIST_CONFIG)


def test_empty_pillow_image_is_rejected():
    with pytest.raises(InputError, match="no pixels"):
        preprocess_in_memory(Image.new("L", (0, 5)), MNIST_CONFIG)


@pytest.mark.parametrize("dtype_name", ["float32", "float16", "bfloat16"])
def test_tensor_that_requires_grad_matches_array(trained_run_directory, dtype_name):
    torch = pytest.importorskip("torch")
    model = mnistlm.load(trained_run_directory)
    grays, labels = get_mnist_samples(20)
    tensor = torch.tensor(grays[:, None] / 255, dtype=getattr(torch, dtype_name)).requires_grad_()
    for images in (tensor, list(tensor)):
        np.testing.assert_allclose(model.inputs(images).images.astype(int), grays, atol=1)
    evaluation = model.evaluate((tensor, torch.tensor(labels)))
    assert evaluation.errors == model.evaluate((grays, labels)).errors
