"""Activations, gradients and curvature in Python, against the float64 reference."""

import numpy as np
import pytest
from helpers.random_networks import (
    Problem,
    are_weights_identical,
    assert_close,
    make_model,
    make_net,
    make_random_problem,
)
from scipy.sparse.linalg import eigsh

import mnistlm
from mnistlm import InputError, Recogniser
from mnistlm.training.initialization import initialize_tensors

TOLERANCE = 1e-3


def compute_reference_hvp(problem, direction):
    samples = zip(problem.images, problem.labels, strict=True)
    products = [problem.reference.hessian_vector_product(direction, *sample) for sample in samples]
    return np.mean(products, axis=0)


def make_small_problem(layers, sample_count, **sections):
    net = make_net({"input": {"size": 4}, "layers": layers, **sections})
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.normal(0, 0.5, mask.shape).astype(np.float32) for name, mask in net.masks.items()
    }
    images = rng.integers(0, 256, (sample_count, 4, 4), np.uint8)
    return Problem(net, tensors, images, rng.integers(0, net.class_count, sample_count))


@pytest.mark.parametrize("seed", range(10))
def test_mean_and_per_sample_gradients_match_reference(seed):
    problem = make_random_problem(seed, sample_count=4)
    reference = problem.reference
    model = Recogniser(make_model(problem))
    expected = np.array(list(map(reference.compute_gradient, problem.images, problem.labels)))
    mean_gradient = model.gradient(problem.images, problem.labels)
    assert_close(mean_gradient, reference.unflatten(expected.mean(axis=0)), TOLERANCE)
    per_sample = model.gradient(problem.images, problem.labels, per_pattern=True)
    for index, expected_gradient in enumerate(expected):
        actual = {name: gradients[index] for name, gradients in per_sample.items()}
        assert_close(actual, reference.unflatten(expected_gradient), TOLERANCE)


@pytest.mark.parametrize("seed", range(10))
def test_curvature_operator_products_match_reference(seed):
    problem = make_random_problem(seed, sample_count=4)
    reference = problem.reference
    model = Recogniser(make_model(problem))
    direction = np.random.default_rng(seed).normal(size=len(reference.weights))
    ggn_products = [reference.ggn_vector_product(direction, image) for image in problem.images]
    hessian_operator = model.curvature_operator(problem.images, problem.labels, method="hessian")
    for operator, expected in (
        (hessian_operator, compute_reference_hvp(problem, direction)),
        (model.curvature_operator(problem.images), np.mean(ggn_products, axis=0)),
    ):
        assert operator.shape == (len(direction), len(direction))
        assert_close(
            operator.unflatten(operator @ direction), reference.unflatten(expected), TOLERANCE
        )
        np.testing.assert_array_equal(direction @ operator, operator @ direction)


@pytest.mark.parametrize("seed", range(10))
def test_activations_match_reference(seed):
    problem = make_random_problem(seed, sample_count=3)
    reference = problem.reference
    model = Recogniser(make_model(problem))
    activations = model.activations(problem.images)
    layer_names = [node.name for node in problem.net.nodes if node.layer_type != "rbf"]
    assert list(activations) == ["input", *layer_names]
    assert activations["out"].shape == (3, problem.net.nodes_by_name["out"].shape[0])
    for index, image in enumerate(problem.images):
        values = [reference.prepare_input(image)]
        for step, (x, factors, _) in zip(reference.steps, reference.forward(image)[1], strict=True):
            values.append(step.apply_activation(step.compute_sums(factors, x)))
        expected = {name: values[reference.value_indices[name]] for name in activations}
        actual = {name: outputs[index].ravel() for name, outputs in activations.items()}
        assert_close(actual, expected)
    np.testing.assert_array_equal(model.activations(problem.images, "L1")["L1"], activations["L1"])
    with pytest.raises(InputError, match="Did you mean 'out'"):
        model.activations(problem.images, ["Out"])


def test_hessian_finds_and_saves_negative_eigenpairs(tmp_path):
    layers = [{"type": "dense", "units": 4, "activation": "tanh"}, {"type": "dense", "units": 3}]
    problem = make_small_problem(layers, 6)
    model = Recogniser(make_model(problem))
    basis = np.eye(len(problem.reference.weights))
    matrix = np.array([compute_reference_hvp(problem, direction) for direction in basis])
    expected = np.linalg.eigvalsh(matrix)[::-1]

    analysis = model.hessian(problem.images, problem.labels, method="hessian", eigenvalues=2)
    assert analysis.spectrum.smallest_eigenvalues[-1] < -0.1
    analysis.save(tmp_path / "h.npz")
    saved = np.load(tmp_path / "h.npz")
    assert saved["eigenvalues"] == pytest.approx(expected[[0, 1, -2, -1]], rel=TOLERANCE)
    vectors = np.hstack([saved[f"{name}.eigenvectors"].reshape(4, -1) for name in model.tensors])
    np.testing.assert_allclose(vectors @ matrix, saved["eigenvalues"][:, None] * vectors, atol=5e-3)
    assert saved["density_values"][[-1, 0]] == pytest.approx(expected[[0, -1]], rel=TOLERANCE)
    grid, density = analysis.spectrum.density.curve()
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=TOLERANCE)

    operator = model.curvature_operator(problem.images, problem.labels, "hessian")
    smallest, _ = eigsh(operator, 1, which="SA", tol=1e-4)
    assert smallest == pytest.approx(expected[-1], rel=TOLERANCE)


def test_hessian_finds_repeated_eigenvalues():
    """Under squared error, every output of a linear layer has the same block of the matrix."""
    problem = make_small_problem([{"type": "dense", "units": 7}], 40, loss="squared-error")
    expected = np.linalg.eigvalsh(problem.reference.compute_ggn(problem.images))[::-1]
    assert expected[6] == pytest.approx(expected[0])
    assert expected[7] < expected[0] / 2
    analysis = Recogniser(make_model(problem)).hessian(problem.images, eigenvalues=9)
    assert analysis.spectrum.eigenvalues == pytest.approx(expected[:9], rel=TOLERANCE)


@pytest.mark.parametrize("form", ["images", "images and labels", "pair"])
def test_hessian_uses_all_given_arrays_without_augmentation(form):
    layers = [{"type": "dense", "units": 3}]
    problem = make_small_problem(layers, 600, distort={"severity": 1.0, "rotation": 30})
    arguments = {
        "images": [problem.images],
        "images and labels": [problem.images, problem.labels],
        "pair": [(problem.images, problem.labels)],
    }[form]
    analysis = Recogniser(make_model(problem)).hessian(*arguments, method="gauss-newton")
    assert analysis.patterns == 600
    assert not analysis.distorted
    expected = problem.reference.compute_ggn(problem.images).diagonal()
    assert_close(analysis.diagonal, problem.reference.unflatten(expected), TOLERANCE)


def test_hessian_subsamples_and_augments_arrays_on_request(trained_run_directory, mnist):
    model = mnistlm.load(trained_run_directory)
    analysis = model.hessian(mnist.images[:100], mnist.labels[:100], patterns=32, distort=True)
    assert analysis.patterns == 32
    assert analysis.distorted


def test_derivatives_on_training_arrays_include_the_held_out_part(small_spec_path, mnist):
    pair = mnist.images[:200], mnist.labels[:200]
    model = mnistlm.train(small_spec_path, data=pair, epochs=1)
    assert model.hessian(*pair).patterns == 200
    assert len(model.gradient(pair, per_pattern=True)["out.bias"]) == 200
    assert are_weights_identical(model.gradient(pair), model.gradient(*pair))


def test_label_dependent_derivatives_reject_unlabeled_images(trained_run_directory, mnist):
    model = mnistlm.load(trained_run_directory)
    images = mnist.images[:4]
    for compute in (
        lambda: model.gradient(images),
        lambda: model.curvature_operator(images, method="hessian"),
        lambda: model.hessian(images, method="hessian"),
    ):
        with pytest.raises(InputError, match="labels"):
            compute()


def compute_reference_input_gradient(problem, index, direction):
    """Return the derivative of one image's loss along `direction`, per uint8 level."""
    reference = problem.reference
    image = problem.images[index]
    losses = [
        reference.compute_sample_loss(image + step * direction, problem.labels[index])
        for step in (1e-5, -1e-5)
    ]
    return (losses[0] - losses[1]) / 2e-5


def assert_input_gradient_matches_reference(problem):
    gradient = Recogniser(make_model(problem), 1).input_gradient(problem.images, problem.labels)
    assert gradient.shape == problem.images.shape
    assert gradient.dtype == np.float32
    rng = np.random.default_rng(0)
    for index, image in enumerate(problem.images[:6]):
        # Scaling each gray level alike preserves the ties of max pooling, and blank pixels.
        directions = rng.normal(size=(3, 256))[:, image] * (image > 0)
        expected = [compute_reference_input_gradient(problem, index, d) for d in directions]
        actual = (directions * gradient[index]).reshape(3, -1).sum(axis=1)
        tolerance = TOLERANCE * np.linalg.norm(gradient[index]) + 1e-9
        np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("seed", range(16))
def test_input_gradient_matches_reference(seed):
    assert_input_gradient_matches_reference(
        make_random_problem(seed, sample_count=1 + seed % 4 * 6)
    )


@pytest.mark.parametrize("slant", [0.4, -3], ids=["estimated", "clipped"])
def test_input_gradient_passes_through_deslanting(slant):
    net = make_net(
        {
            "input": {"size": [9, 15], "deslant": True, "range": [-1, 2]},
            "layers": [{"type": "dense", "units": 3}],
        }
    )
    rng = np.random.default_rng(0)
    rows, columns = np.indices((8, 14))
    stroke = abs(columns - 7 - slant * (rows - 4)) < 2
    images = (rng.integers(1, 256, (3, 8, 14)) * stroke).astype(np.uint8)
    tensors = {
        name: rng.normal(0, 0.1, mask.shape).astype(np.float32) for name, mask in net.masks.items()
    }
    assert_input_gradient_matches_reference(Problem(net, tensors, images, np.arange(3)))


def test_input_gradient_has_units_and_layout_of_argument(trained_run_directory, mnist):
    model = mnistlm.load(trained_run_directory, threads=1)
    x, y = mnist.images[:9], mnist.labels[:9]
    expected = model.input_gradient(x, y)

    def assert_gradient(images, expected_gradient, labels=y, **options):
        actual = model.input_gradient(images, labels, **options)
        assert actual.shape == images.shape
        np.testing.assert_allclose(actual, expected_gradient, atol=1e-4 * abs(actual).max())

    assert_gradient(x / 255, 255 * expected)
    assert_gradient(x[:, None] / 127.5 - 1, 127.5 * expected[:, None])
    assert_gradient(255 - x, -expected)
    assert_gradient(x.reshape(9, -1), expected.reshape(9, -1))
    assert_gradient(np.moveaxis(x, 0, 2), np.moveaxis(expected, 0, 2))
    assert_gradient(x * 4.0, expected / 4, pixel_range=(0, 1020))
    assert_gradient(x.mT, expected.mT, transpose=True)
    assert_gradient(x[3], expected[3], labels=y[3])


def test_input_gradient_of_gray_image_sums_color_channels():
    problem = make_small_problem([{"type": "dense", "units": 3}], 5)
    net = make_net({"input": {"size": 4, "channels": 3}, "layers": [{"type": "dense", "units": 3}]})
    color_images = np.repeat(problem.images[..., None], 3, axis=3)
    model = Recogniser(make_model(Problem(net, initialize_tensors(net), color_images, None)), 1)
    expected = model.input_gradient(color_images, problem.labels).sum(axis=3)
    np.testing.assert_allclose(model.input_gradient(problem.images, problem.labels), expected)


def test_input_gradient_rejects_what_it_cannot_differentiate(trained_run_directory, mnist):
    model = mnistlm.load(trained_run_directory, threads=1)
    enlarged = mnist.images[:2].repeat(2, axis=1).repeat(2, axis=2)
    labels = mnist.labels[:2]
    with pytest.raises(InputError, match=r"shape \(56, 56\).*Pass model.inputs"):
        model.input_gradient(enlarged, labels)
    prepared = model.inputs(enlarged).images
    assert model.input_gradient(prepared, labels, prepare="none", pixel_range=(0, 255)).any()
    with pytest.raises(InputError, match="array of images and their labels, got str"):
        model.input_gradient("digit.png", 3)


@pytest.mark.parametrize("method", ["gauss-newton", "hessian", "kronecker"])
@pytest.mark.parametrize("seed", range(8))
def test_layer_operator_is_diagonal_block_of_whole_operator(method, seed):
    problem = make_random_problem(seed, sample_count=5)
    model = Recogniser(make_model(problem), 1)
    arguments = problem.images, problem.labels, method
    whole = model.curvature_operator(*arguments)
    zeros = whole.unflatten(np.zeros(whole.shape[0]))
    for node in filter(lambda node: node.tensor_shapes, problem.net.nodes):
        block = model.curvature_operator(*arguments, layer=node.name)
        vector = np.random.default_rng(0).normal(size=block.shape[0])
        direction = block.unflatten(vector)
        assert list(direction) == list(node.tensor_shapes)
        expected = whole.unflatten(whole @ whole.flatten(zeros | direction))
        assert_close(block.unflatten(block @ vector), {name: expected[name] for name in direction})


def test_operator_rejects_invalid_layer_or_budget():
    problem = make_small_problem([{"name": "out", "type": "dense", "units": 3}], 2)
    model = Recogniser(make_model(problem), 1)
    with pytest.raises(InputError, match=r"no layer 'outs' has weights\. Did you mean 'out'"):
        model.curvature_operator(problem.images, layer="outs")
    with pytest.raises(InputError, match="cache_bytes must be finite and >= 0, got -1"):
        model.curvature_operator(problem.images, cache_bytes=-1)
