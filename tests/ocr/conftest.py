import numpy as np
import pytest
from helpers.datasets import preprocess_array
from helpers.pages import render_page
from PIL import Image

import mnistlm
from mnistlm.imaging import MNIST_CONFIG
from mnistlm.imaging.measurements import find_bounding_box

TEMPLATE_ANGLES = (0, 5)  # degrees


class TemplateClassifier:
    """A fake model of single characters, which scores by cosine similarity to the font's digits."""

    classes = tuple("0123456789")
    preparation = MNIST_CONFIG

    def __init__(self, members):
        self.members = members
        digits = [render_page([digit], size=(200, 200)) for digit in self.classes]
        images = [
            digit.rotate(angle, fillcolor=255) for digit in digits for angle in TEMPLATE_ANGLES
        ]
        self.templates = compute_unit_features(preprocess_array(np.stack(images), MNIST_CONFIG))

    def predict_scores(self, images, threads):
        similarities = compute_unit_features(images) @ self.templates.T
        return similarities.reshape(len(images), len(self.classes), -1).max(axis=2) ** 8


def compute_unit_features(images):
    """Images are aligned by their boxes, since a center of mass may round either way."""
    crops = [Image.fromarray(image[find_bounding_box(image > 0)]) for image in images]
    features = np.array([crop.resize((12, 16)) for crop in crops], float).reshape(len(images), -1)
    return features / np.linalg.norm(features, axis=1, keepdims=True)


@pytest.fixture(scope="session")
def reader():
    return mnistlm.load("reader", threads=1)


@pytest.fixture(scope="session")
def template_classifier(trained_run_directory):
    members = mnistlm.load(trained_run_directory).model.members
    return mnistlm.Recogniser(TemplateClassifier(members), threads=1)


@pytest.fixture(params=["reader", "template_classifier"])
def recogniser(request):
    """A CTC model, and a model of single characters."""
    return request.getfixturevalue(request.param)
