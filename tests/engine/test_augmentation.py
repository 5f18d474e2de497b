"""Augmentation, deslanting and dropout masks."""

import numpy as np
import pytest
from helpers.random_networks import Problem, make_model, make_net
from helpers.reference import compute_dropout_mask
from scipy import ndimage

from mnistlm import Recogniser
from mnistlm.engine import InferenceSession, Samples
from mnistlm.spec import INPUT, load_net
from mnistlm.training.initialization import initialize_tensors

NO_AUGMENTATION = {"rotation": 0, "scale": 0, "shear": 0, "shift": 0, "elastic_alpha": 0}
SIZE = (27, 31)
ROWS, COLUMNS = np.indices(SIZE)
INTERIOR = np.s_[:, 8:-8, 8:-8]  # of [sample, row, column]: never sampled from outside the image


def augment(image, count=400, severity=1.0, seed=0, **distort):
    """Return augmented copies [sample, row, column]; for color, [sample, channel, row, column]."""
    is_color = image.ndim == 3
    size = image.shape[:2]
    net = make_net(
        {
            "input": {"size": size, "range": [0, 255], "channels": 3 if is_color else 1},
            "distort": NO_AUGMENTATION | distort,
            "layers": [{"type": "dense", "units": 2}],
        }
    )
    images = np.repeat(image.astype(np.uint8)[None], count, axis=0)
    samples = Samples(images, np.arange(count), seed=seed)
    inputs = InferenceSession(net, {}, size).compute_activations(samples, severity)[INPUT]
    return inputs if is_color else inputs[:, 0]


def measure_source_coordinates(**options):
    """Return the (rows, columns) that each pixel is sampled from, by augmenting linear ramps."""
    return augment(8 * ROWS, **options) / 8, augment(8 * COLUMNS, **options) / 8


def test_resampling_is_bilinear():
    image = np.random.default_rng(0).integers(0, 256, SIZE)
    options = {"rotation": 20, "scale": 0.1, "shift": 1, "elastic_alpha": 20, "count": 20}
    coordinates = [axis[INTERIOR] for axis in measure_source_coordinates(**options)]
    expected = ndimage.map_coordinates(image.astype(float), coordinates, order=1)
    np.testing.assert_allclose(augment(image, **options)[INTERIOR], expected, atol=0.01)


def test_pixels_from_outside_image_are_background():
    shifted = augment(np.full(SIZE, 255), shift=1000)
    assert np.mean(shifted.max(axis=(1, 2)) == 0) > 0.99


@pytest.mark.parametrize("border", ["black", "reflect"])
@pytest.mark.parametrize("scale", [0, 1e-30], ids=["copied", "resampled"])
def test_flip_with_integer_shift_copies_pixels_exactly(border, scale):
    """A negligible `scale` changes no coordinate, but selects the resampling kernel."""
    image = np.random.default_rng(0).integers(0, 256, (*SIZE, 3))
    mode = "reflect" if border == "reflect" else "constant"
    padded = np.pad(np.moveaxis(image, 2, 0), ((0, 0), (2, 2), (2, 2)), mode)
    crops = np.lib.stride_tricks.sliding_window_view(padded, (3, *SIZE)).reshape(-1, 3, *SIZE)
    expected = {crop.tobytes() for crop in np.vstack([crops, crops[..., ::-1]]).astype(np.float32)}
    options = {"shift": 2.5, "flip": True, "integer_shift": True, "count": 600}
    augmented = augment(image, border=border, scale=scale, **options)
    assert {sample.tobytes() for sample in augmented} == expected


@pytest.mark.parametrize("size", [(1, 1), (1, 6), (2, 3), (9, 17)])
@pytest.mark.parametrize("border", ["black", "reflect"])
def test_pixel_copy_matches_resampling_for_shifts_beyond_image(size, border):
    image = np.random.default_rng(0).integers(0, 256, size)
    options = {"shift": 20, "flip": True, "erase": 1, "contrast": 0.3, "integer_shift": True}
    copied = augment(image, border=border, **options)
    np.testing.assert_array_equal(copied, augment(image, border=border, scale=1e-30, **options))


@pytest.mark.parametrize("shift", [2, 100])
def test_reflected_warp_matches_float64_mirror_interpolation(shift):
    image = np.random.default_rng(0).integers(0, 256, SIZE)
    options = {"rotation": 40, "scale": 0.2, "count": 20}
    # The linear part of each warp is measured at the center, where no border is sampled.
    coordinates = np.array(measure_source_coordinates(**options), float)
    row_slopes = (coordinates[..., 18, 15] - coordinates[..., 8, 15]) / 10
    column_slopes = (coordinates[..., 13, 20] - coordinates[..., 13, 10]) / 10
    shifted = np.array(measure_source_coordinates(shift=10, count=20), float)
    center = np.array([[13], [15]])
    origins = center + (shifted[..., 13, 15] - center) * shift / 10
    sources = (
        origins[..., None, None]
        + row_slopes[..., None, None] * (ROWS - 13)
        + column_slopes[..., None, None] * (COLUMNS - 15)
    )
    expected = ndimage.map_coordinates(image.astype(float), sources, order=1, mode="mirror")
    actual = augment(image, border="reflect", shift=shift, **options)
    np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.parametrize("elastic_alpha", [20, 1e6])
def test_reflected_border_adds_no_black(elastic_alpha):
    options = {"rotation": 180, "shift": 1000, "elastic_alpha": elastic_alpha}
    np.testing.assert_array_equal(augment(np.full(SIZE, 200), border="reflect", **options), 200)


def test_zero_severity_leaves_image_unchanged():
    image = np.random.default_rng(0).integers(0, 256, SIZE)
    (augmented,) = augment(image, count=1, severity=0, rotation=30, elastic_alpha=34)
    np.testing.assert_allclose(augmented, image, atol=1e-3)


@pytest.mark.parametrize(("sigma", "alpha"), [(4, 34), (8, 41.4), (1.5, 6)])
def test_elastic_field_matches_smoothed_uniform_noise(sigma, alpha):
    noise = np.random.default_rng(0).uniform(-1, 1, (900, 900))
    expected = alpha * ndimage.gaussian_filter(noise, sigma, mode="wrap")
    rows, columns = measure_source_coordinates(elastic_sigma=sigma, elastic_alpha=alpha)
    vertical = (rows - ROWS)[INTERIOR]
    horizontal = (columns - COLUMNS)[INTERIOR]
    for field in (vertical, horizontal):
        assert field.std() == pytest.approx(expected.std(), rel=0.08)
        assert np.diff(field).std() == pytest.approx(np.diff(expected).std(), rel=0.12)
    assert abs(np.corrcoef(vertical.ravel(), horizontal.ravel())[0, 1]) < 0.1


def test_truncated_elastic_kernel_gives_oneills_field_size():
    distort = load_net("oneill").spec.distort
    rows, _ = measure_source_coordinates(
        count=3000,
        elastic_sigma=distort.elastic_sigma,
        elastic_alpha=distort.elastic_alpha,
        elastic_kernel=distort.elastic_kernel,
    )
    assert (rows - ROWS)[INTERIOR].std() == pytest.approx(1.20, abs=0.04)


def test_affine_parameters_span_their_ranges():
    def get_slope_at_center(coordinates):
        return coordinates[:, 13, 16] - coordinates[:, 13, 15]

    def assert_spans(values, limit):
        assert [values.min(), values.max()] == pytest.approx([-limit, limit], rel=0.04)

    rows, _ = measure_source_coordinates(rotation=15)
    assert_spans(np.degrees(np.arcsin(get_slope_at_center(rows))), 15)
    _, columns = measure_source_coordinates(scale=0.2)
    assert_spans(get_slope_at_center(columns) - 1, 0.2)
    _, columns = measure_source_coordinates(shift=2)
    assert_spans(columns[:, 13, 15] - 15, 2)


def test_thickness_dilates_and_erodes_strokes():
    image = 200 * (np.abs(COLUMNS - 15) < 2)  # a stroke three pixels wide
    widths = augment(image, thickness=1)[:, 13].sum(axis=1) / 200
    assert [widths.min(), widths.max()] == pytest.approx([2.3, 4], abs=0.05)
    extreme = augment(image, severity=10, thickness=1)
    assert extreme.min() == 0
    assert extreme.max() == pytest.approx(200)


@pytest.mark.parametrize(("severity", "side"), [(1, 6), (0.5, 3), (0, 0)])
def test_erased_square_scales_with_severity(severity, side):
    is_erased = augment(np.full(SIZE, 255), severity=severity, erase=6) < 1
    np.testing.assert_array_equal(is_erased.sum(axis=(1, 2)), side**2)
    np.testing.assert_array_equal(is_erased.any(axis=1).sum(axis=1), side)
    assert is_erased[INTERIOR].any(axis=0).all() == bool(side)


def test_oversized_erased_square_is_clipped_to_image():
    assert not augment(np.full(SIZE, 255), severity=10, erase=1024).any()


def test_augmentation_is_determined_by_seed_and_sample_index():
    first, repeated, other = (augment(8 * ROWS, 20, seed=seed, shift=2) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert len(np.unique(np.concatenate([first, other]), axis=0)) == 40


def test_flip_mirrors_all_channels_of_half_the_images():
    image = np.random.default_rng(0).integers(0, 256, (*SIZE, 3))
    augmented = augment(image, flip=True)
    channels = np.moveaxis(image, 2, 0)
    is_unchanged = abs(augmented - channels).max(axis=(1, 2, 3)) < 0.01
    is_flipped = abs(augmented - channels[..., ::-1]).max(axis=(1, 2, 3)) < 0.01
    assert (is_unchanged ^ is_flipped).all()
    assert is_flipped.mean() == pytest.approx(0.5, abs=0.08)


def test_brightness_and_contrast_span_their_ranges():
    image = np.random.default_rng(0).integers(50, 200, (*SIZE, 3))
    shifts = augment(image, brightness=0.2).mean(axis=(1, 2, 3)) - image.mean()
    assert [shifts.min(), shifts.max()] == pytest.approx([-51, 51], rel=0.04)
    augmented = augment(image, contrast=0.3)
    gains = augmented.std(axis=(1, 2, 3)) / image.std()
    assert [gains.min(), gains.max()] == pytest.approx([0.7, 1.3], abs=0.02)
    np.testing.assert_allclose(augmented.mean(axis=(1, 2, 3)), image.mean(), rtol=1e-4)


def test_dropout_masks_are_distinct_and_preserve_mean():
    """The gradient tests check that the engine uses these same masks."""
    rng_keys = [Samples(None, np.arange(200), seed=seed).compute_rng_keys() for seed in (0, 1)]
    masks = np.array(
        [
            compute_dropout_mask(key, layer, 50, 0.3)
            for key in np.hstack(rng_keys)
            for layer in (1, 2)
        ]
    )
    assert np.unique(masks) == pytest.approx([0, 1 / 0.7])
    assert masks.mean() == pytest.approx(1, abs=0.02)
    assert len(np.unique(masks, axis=0)) == 800


@pytest.fixture
def deslant_problem():
    """Strokes with slants of 0.5, −0.8 and 4, a horizontal stroke, and a blank image."""
    rows, columns = np.indices((20, 23))
    strokes = [1.5 - np.abs(columns - 11 - slant * (rows - 9.5)) for slant in (0.5, -0.8, 4)]
    images = (255 * np.array([*strokes, rows == 7, 0 * rows]).clip(0, 1)).astype(np.uint8)
    layers = [{"type": "dense", "units": 9}]
    net = make_net({"input": {"size": [21, 26], "deslant": True}, "layers": layers})
    return Problem(net, initialize_tensors(net), images, None)


def test_deslant_makes_strokes_vertical(deslant_problem):
    problem = deslant_problem
    session = InferenceSession(problem.net, problem.tensors, problem.image_size)
    inputs = session.compute_activations(problem.samples)[INPUT]
    expected = list(map(problem.reference.prepare_input, problem.images))
    np.testing.assert_allclose(inputs.reshape(len(inputs), -1), expected, atol=1e-4)
    stroke_columns = inputs[:2, 0, 1:].argmax(axis=2)
    np.testing.assert_array_equal(np.ptp(stroke_columns, axis=1), 0)


def test_deslant_in_onnx_export_matches_reference(deslant_problem, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    images = deslant_problem.images
    Recogniser(make_model(deslant_problem), 1).export(tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (scores,) = session.run(None, {"pixels": images[:, None].astype(np.float32)})
    expected = list(map(deslant_problem.reference.compute_scores, images))
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-5)
