"""The diagonal and the spectrum, against the float64 reference's dense matrix."""

import numpy as np
import pytest
from helpers.random_networks import Problem, assert_close, make_model, make_net, make_random_problem

import mnistlm
from mnistlm import InputError
from mnistlm.curvature.analysis import analyze_curvature
from mnistlm.curvature.spectrum import SpectrumConfig, estimate_coarse_density
from mnistlm.engine import Samples


def analyze_problem(problem, method, **spectrum_options):
    samples = Samples.from_arrays(problem.images)
    config = SpectrumConfig(**spectrum_options)
    return analyze_curvature(make_model(problem), samples, method, False, 1, config)


def get_largest_eigenvalues(matrix, count):
    return np.linalg.eigvalsh(matrix)[::-1][:count]


@pytest.mark.parametrize("seed", [0, 2, 3, 4])
def test_ggn_analysis_matches_dense_matrix(seed):
    problem = make_random_problem(seed, sample_count=6)
    reference = problem.reference
    matrix = reference.compute_ggn(problem.images)
    analysis = analyze_problem(problem, "gauss-newton", eigenvalues=3)
    assert_close(analysis.diagonal, reference.unflatten(np.diag(matrix)))
    assert_close(
        analysis.saliencies, reference.unflatten(np.diag(matrix) * reference.weights**2 / 2)
    )
    expected = get_largest_eigenvalues(matrix, 3)
    assert analysis.spectrum.eigenvalues == pytest.approx(expected, rel=1e-3)
    assert analysis.spectrum.trace == pytest.approx(np.trace(matrix), rel=1e-4)
    assert analysis.spectrum.largest_stable_rate == pytest.approx(2 / expected[0], rel=1e-3)

    indices = np.concatenate(
        [reference.weight_indices[name].ravel() for name in ("out.weight", "out.bias")]
    )
    layer_block = matrix[np.ix_(indices, indices)]
    spectrum = analyze_problem(problem, "gauss-newton", eigenvalues=3, layer="out").spectrum
    assert spectrum.eigenvalues == pytest.approx(get_largest_eigenvalues(layer_block, 3), rel=1e-3)


def test_lecun_diagonal_sums_over_connections_of_shared_weight():
    layers = [{"name": "C", "type": "conv", "maps": 1, "kernel": 1}]
    net = make_net({"input": {"size": [2, 3]}, "layers": layers, "loss": "squared-error"})
    tensors = {name: np.ones(mask.shape, "f4") for name, mask in net.masks.items()}
    white_image = np.full((1, 2, 3), 255, np.uint8)
    analysis = analyze_problem(Problem(net, tensors, white_image, None), "lecun")
    assert analysis.diagonal["C.weight"].item() == pytest.approx(6)


def test_standard_errors_match_per_sample_variance():
    problem = make_random_problem(1, sample_count=12)
    per_sample = np.array(list(map(problem.reference.estimate_hessian_diagonal, problem.images)))
    expected = problem.reference.unflatten(per_sample.std(axis=0, ddof=1) / np.sqrt(12))
    assert_close(analyze_problem(problem, "lecun").standard_errors, expected, tolerance=1e-3)


def test_analysis_does_not_depend_on_chunk_size(monkeypatch):
    problem = make_random_problem(0, sample_count=300)
    expected = analyze_problem(problem, "gauss-newton", eigenvalues=2)
    monkeypatch.setattr("mnistlm.engine.curvature_session.CHUNK_OPERAND_COUNT", 1000)
    chunked = analyze_problem(problem, "gauss-newton", eigenvalues=2)
    assert_close(chunked.diagonal, expected.diagonal)
    assert chunked.spectrum.eigenvalues == pytest.approx(expected.spectrum.eigenvalues, rel=1e-3)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("newton", {}, "no method 'newton'"),
        ("hessian", {}, "depends on the labels"),
        ("lecun", {"eigenvalues": -1}, "eigenvalues must be >= 0, got -1"),
        ("lecun", {"eigenvalues": 10**6}, "eigenvalues must be at most .*, got 1,000,000"),
        ("lecun", {"layer": "out"}, "layer='out' applies only to eigenvalues"),
        ("lecun", {"eigenvalues": 1, "layer": "missing"}, "no layer 'missing'"),
    ],
)
def test_analysis_rejects_invalid_request(method, options, message):
    with pytest.raises(InputError, match=message):
        analyze_problem(make_random_problem(0), method, **options)


def test_coarse_density_ends_at_largest_eigenvalue(trained_run_directory, mnist):
    recogniser = mnistlm.load(trained_run_directory)
    images = mnist.images[:32]
    (expected,) = recogniser.hessian(images, distort=False, eigenvalues=1).spectrum.eigenvalues
    estimate = estimate_coarse_density(recogniser.model, images, threads=1)
    assert estimate.largest_eigenvalue == pytest.approx(expected, rel=1e-3)


def test_coarse_density_is_none_for_saturated_softmax(trained_run_directory, mnist):
    model = mnistlm.load(trained_run_directory).model
    model.tensors["out.bias"][0] = 1e6
    assert estimate_coarse_density(model, mnist.images[:16], threads=1) is None
