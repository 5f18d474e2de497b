"""The inputs of prediction."""

import gzip
import os

import numpy as np
import pytest
from helpers.dataset_files import (
    IMAGES,
    capture_bytes,
    encode_image,
    encode_npy,
    encode_png,
    format_csv,
    write_files,
)
from helpers.datasets import compute_similarity, encode_idx
from PIL import Image

from mnistlm import InputError
from mnistlm.datasets import load_prediction_inputs
from mnistlm.imaging import MNIST_CONFIG
from mnistlm.imaging.preprocess import find_blank_images


def load_images(images):
    return load_prediction_inputs(images, MNIST_CONFIG).images


def test_standardized_images_are_scaled_by_their_extremes():
    standardized = (IMAGES[:30] / 255 - 0.1307) / 0.3081
    np.testing.assert_allclose(load_images(standardized).astype(int), IMAGES[:30], atol=1)


def test_matrix_is_one_image_or_many_by_content():
    small_images = np.array([Image.fromarray(image).resize((16, 16)) for image in IMAGES])
    assert len(load_images(small_images.reshape(90, 256))) == 90
    assert len(load_images(np.asarray(Image.fromarray(IMAGES[0]).resize((256, 200))))) == 1


def test_preprocess_does_not_mutate_input():
    images = IMAGES[:30].copy()
    images[3] = ~images[3]
    original = images.copy()
    preprocessed = load_images(images)
    np.testing.assert_array_equal(images, original)
    assert compute_similarity(preprocessed[3], IMAGES[3]) > 0.95
    np.testing.assert_array_equal(preprocessed[3], load_images(images[3])[0])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.full((2, 28, 28), np.nan), "NaN"),
        (np.zeros(783), "shape"),
        (np.array(["a"]), "pixels were expected"),
        (np.zeros((0, 5)), "no images"),
        ([np.zeros((3, 3)), np.zeros((4, 4))], "differ in size"),
    ],
)
def test_invalid_array_is_refused(array, message):
    with pytest.raises(InputError, match=message):
        load_images(array)


def test_inputs_keep_order_past_unreadable_and_blank_files(tmp_path):
    files = {
        "in/0.png": encode_png(0),
        "in/1.png": encode_image(np.full((50, 50), 255, np.uint8)),
        "in/10.png": encode_png(0)[:80],
        "more.npy": encode_npy(IMAGES[1:4]),
    }
    write_files(tmp_path, files)
    paths = [tmp_path / name for name in ("in", "missing.png", "more.npy")]
    inputs = load_prediction_inputs(paths, MNIST_CONFIG)
    names = [os.path.relpath(source, tmp_path) for source in inputs.sources]
    assert names == ["in/0.png", "in/1.png", "more.npy:1", "more.npy:2", "more.npy:3"]
    is_blank = find_blank_images(inputs.images, MNIST_CONFIG)
    np.testing.assert_array_equal(inputs.images[~is_blank], IMAGES[:4])
    assert [os.path.basename(source) for source, _ in inputs.problems] == ["10.png", "missing.png"]
    assert inputs.problem_positions == [2, 2]


def test_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in load_prediction_inputs(tmp_path / "pipe", MNIST_CONFIG).problems[0][1]


TABLE_HEADER = ",".join(["label", *(f"p{index}" for index in range(16))]) + "\n"
FUZZED_FILES = {
    "idx": encode_idx(IMAGES[:1, :8, :8]),
    "idx.gz": gzip.compress(encode_idx(IMAGES[:3]), mtime=0),
    "set.npz": capture_bytes(np.savez_compressed, x=IMAGES[:3], y=[1, 2, 3]),
    "set.npy": encode_npy(IMAGES[:1, :8, :8]),
    "set.csv": (TABLE_HEADER + format_csv(IMAGES[:3, 9, 5:22])).encode(),
    "list.csv": b"file,label\na.png,1\na.png,2\n",
    "a.png": encode_png(0),
}


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("name", FUZZED_FILES)
def test_corrupt_file_is_read_or_reported(tmp_path, name):
    write_files(tmp_path, FUZZED_FILES)
    rng = np.random.default_rng(0)
    problem_count = 0
    for _ in range(100):
        content = bytearray(FUZZED_FILES[name])
        for offset in rng.integers(len(content), size=rng.integers(1, 4)):
            content[offset : offset + rng.integers(3)] = [rng.choice([*b'\0\n",;. 9e-\xff'])]
        if rng.random() < 0.2:
            content = content[: rng.integers(len(content))]
        (tmp_path / name).write_bytes(content)
        inputs = load_prediction_inputs(tmp_path / name, MNIST_CONFIG)
        assert inputs.problems or len(inputs.images)
        problem_count += bool(inputs.problems)
    assert problem_count > 20
