"""The NumPy filters, against SciPy's."""

import numpy as np
import pytest
from scipy import ndimage

from mnistlm.imaging.morphology import (
    blur_binomial,
    compute_cell_percentiles,
    compute_window_sums,
    dilate,
    erode,
)


def generate_images_and_radii():
    rng = np.random.default_rng(0)
    for _ in range(50):
        image = rng.integers(256, size=rng.integers(1, 30, 2), dtype=np.uint8)
        yield image, tuple(rng.integers(20, size=2).tolist())


@pytest.mark.parametrize(
    ("function", "reference"), [(dilate, ndimage.maximum_filter), (erode, ndimage.minimum_filter)]
)
def test_extremum_filter_matches_scipy(function, reference):
    for image, radii in generate_images_and_radii():
        expected = reference(image, [2 * radius + 1 for radius in radii], mode="nearest")
        np.testing.assert_array_equal(function(image, radii), expected)


def test_binomial_blur_matches_scipy():
    weights = np.outer((1, 2, 1), (1, 2, 1))
    for image, _ in generate_images_and_radii():
        expected = ndimage.convolve(image.astype(float), weights, mode="nearest")
        np.testing.assert_array_equal(blur_binomial(image), expected)


def test_window_sums_match_scipy():
    for image, (radius, _) in generate_images_and_radii():
        side = 2 * radius + 1
        expected = ndimage.uniform_filter(image.astype(float), side, mode="reflect") * side**2
        np.testing.assert_allclose(compute_window_sums(image, radius), expected, atol=1e-6)


def test_cell_percentiles_ignore_incomplete_cells():
    percentiles = compute_cell_percentiles(np.arange(35).reshape(5, 7), 3, (0, 50, 100))
    assert percentiles.tolist() == [[[0, 3]], [[8, 11]], [[16, 19]]]
