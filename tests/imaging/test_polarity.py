"""Dark and light text are told apart under uneven illumination."""

import numpy as np
import pytest
from helpers.datasets import get_mnist_samples

from mnistlm.imaging.polarity import has_light_foreground


def draw_line(start, is_light):
    strokes = np.hstack(get_mnist_samples(6, start)[0]) / 255
    return 60 + 150 * strokes if is_light else 230 - 120 * strokes


@pytest.mark.parametrize("is_light", [False, True])
@pytest.mark.parametrize("darkest_illumination", [1.0, 0.6, 0.25])
def test_line_polarity_survives_lighting_gradient(is_light, darkest_illumination):
    for start in range(0, 120, 6):
        line = draw_line(start, is_light)
        line *= np.linspace(1, darkest_illumination, line.shape[1])
        assert has_light_foreground(line.astype(np.uint8)) == is_light


@pytest.mark.parametrize("is_light", [False, True])
def test_mask_excludes_text_of_opposite_polarity(is_light):
    lines = [draw_line(0, is_light), *(draw_line(start, not is_light) for start in (6, 12, 18))]
    mask = np.array([[True], [False], [False], [False]])
    assert has_light_foreground(np.vstack(lines).astype(np.uint8), mask) == is_light
