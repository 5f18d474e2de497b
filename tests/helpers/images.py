"""Drawn digits and crops, for the tests of `mnistlm.imaging`."""

import numpy as np
from PIL import Image, ImageDraw

from mnistlm.datasets import load_prediction_inputs
from mnistlm.imaging import MNIST_CONFIG


def draw_four(pen_width=10, size=(160, 200), scale=1.0, offset=(30, 30)):
    """Return a black 4 on white. `size` is (width, height), and `offset` is (x, y)."""
    image = Image.new("L", size, 255)
    for stroke in ([(20, 0), (0, 80), (95, 80)], [(70, 10), (70, 140)]):
        points = np.array(stroke) * scale + offset
        ImageDraw.Draw(image).line(points.ravel().tolist(), 0, pen_width)
    return image


def preprocess_file(path, config=MNIST_CONFIG):
    """Return the single image at `path` as `predict` preprocesses it."""
    inputs = load_prediction_inputs([path], config)
    assert not inputs.problems
    (image,) = inputs.images
    return image
