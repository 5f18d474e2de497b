"""Small datasets, and shortcuts for loading them."""

import functools
import gzip
import importlib.util
from pathlib import Path

import numpy as np
from PIL import Image

from mnistlm.datasets import DataOptions, ModelInputSpec, load_dataset, load_split
from mnistlm.imaging import MNIST_CONFIG, preprocess_in_memory
from mnistlm.imaging.config_selection import InputConstraints

DIGITS = tuple("0123456789")
IDX_TYPE_CODES = {"uint8": 0x08, "int32": 0x0C, "float32": 0x0D}


@functools.cache
def load_mnist(split="test"):
    return load_for_mnist_model(None, split)


def load_for_mnist_model(data, split="train", classes=DIGITS, **options):
    """Return one split, preprocessed for a model that was trained on MNIST."""
    model_input = ModelInputSpec(MNIST_CONFIG, tuple(classes))
    return load_split(data, model_input, split, DataOptions.from_keywords(options))[0]


def load_training_dataset(data, size=(29, 29), model_input=None, **options):
    """Return the whole dataset, preprocessed for a new model whose input has `size`."""
    constraints = InputConstraints(size)
    return load_dataset(data, constraints, DataOptions.from_keywords(options), model_input)


def preprocess_array(images, config):
    """Return arrays or Pillow images as a model with `config` gets them."""
    return preprocess_in_memory(images, config).images


def get_mnist_samples(count=30, start=0):
    """Return (images, labels) of `count` consecutive samples of MNIST's test split."""
    rows = slice(start, start + count)
    return load_mnist().images[rows], load_mnist().labels[rows]


@functools.cache
def import_photo_generator():
    """Import the script that draws digits on paper and simulates photographing them."""
    path = Path(__file__).parents[2] / "scripts" / "pictures.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def encode_idx(array):
    magic_number = bytes([0, 0, IDX_TYPE_CODES[array.dtype.name], array.ndim])
    shape = np.array(array.shape, ">u4").tobytes()
    return magic_number + shape + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx(directory, images, labels, name="train-{}-idx{}-ubyte", compress=False):
    """Write an image file and a label file, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    labels = labels.astype(np.uint8) if labels.ndim == 1 else labels
    paths = [directory / name.format("images", 3), directory / name.format("labels", labels.ndim)]
    for path, array in zip(paths, (images, labels), strict=True):
        path.write_bytes(gzip.compress(encode_idx(array)) if compress else encode_idx(array))
    return paths


def write_class_directories(directory, images, labels):
    """Write each image as <directory>/<label>/<index>.png."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"{index}.png")


def compute_similarity(first, second):
    """Return the correlation of two images, blurred so that a one-pixel shift matters little."""
    from scipy.ndimage import gaussian_filter

    blurred = [gaussian_filter(image.astype(float), 1.2).ravel() for image in (first, second)]
    return np.corrcoef(blurred)[0, 1]
