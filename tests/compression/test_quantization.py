"""Quantized models: their accuracy, their files, and the operations that accept them."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
from helpers.compressed_models import make_random_model, make_random_quantized_model
from helpers.model_files import write_edited_copy
from helpers.reference import ReferenceNetwork

import mnistlm
from mnistlm import InputError
from mnistlm.models import load_model, save_model
from mnistlm.models.model import is_weight
from mnistlm.models.quantized import QuantizedModel, dequantize_model
from mnistlm.models.serialization import model_to_bytes


@pytest.fixture(scope="module")
def quantized(trained_run_directory, digits_npz_path):
    return mnistlm.load(trained_run_directory, threads=1).quantize(4, digits_npz_path)


@pytest.mark.parametrize("seed", range(40))
def test_integer_network_matches_reference(seed, tmp_path):
    model, problem = make_random_quantized_model(seed, 8)
    images, labels = problem.images[:8], problem.labels[:8]
    result = model.evaluate(images, labels, 1)
    # An rbf layer's squared distances amplify the rounding of its input.
    score_tolerance = 0.05 if model.net.loss.requires_rbf else 0.03
    for reference in problem.reference, ReferenceNetwork(model.net, model.tensors):
        outputs = [reference.forward(image)[0] for image in images]
        np.testing.assert_allclose(
            result.scores, list(map(reference.compute_scores, images)), 0.03, score_tolerance
        )
        expected_losses = list(map(reference.compute_loss, outputs, labels))
        np.testing.assert_allclose(result.losses, expected_losses, 0.03, 0.03)

    float_tensors = make_random_model(seed)[0].tensors
    for name in filter(is_weight, float_tensors):
        assert not model.tensors[name][float_tensors[name] == 0].any()

    save_model(model, tmp_path / "m.safetensors")
    loaded = load_model(tmp_path / "m.safetensors")
    assert (loaded.predict_scores(images, 1) == result.scores).all()
    assert model_to_bytes(loaded) == model_to_bytes(model)


def test_gptq_outperforms_rounding_to_nearest(trained_run_directory, digits_npz_path, mnist):
    original = mnistlm.load(trained_run_directory)
    gptq_model = original.quantize(2, digits_npz_path).model
    nearest_tensors = dict(original.model.tensors)
    for layer_name, scales in gptq_model.scales.items():
        name = f"{layer_name}.weight"
        assert set(np.rint(gptq_model.tensors[name].T / scales).flat) <= {-2, -1, 0, 1}
        nearest_tensors[name] = (np.rint(nearest_tensors[name].T / scales).clip(-2, 1) * scales).T
    nearest_model = replace(original.model, tensors=nearest_tensors)

    images = mnist.images[-500:]
    expected_scores = original.model.predict_scores(images, 1)
    gptq_error, nearest_error = (
        np.square(model.predict_scores(images, 1) - expected_scores).sum()
        for model in (gptq_model, nearest_model)
    )
    assert gptq_error < nearest_error / 2


def test_quantization_is_independent_of_thread_count(
    trained_run_directory, digits_npz_path, quantized
):
    threaded = mnistlm.load(trained_run_directory, threads=3).quantize(4, digits_npz_path)
    assert model_to_bytes(threaded.model) == model_to_bytes(quantized.model)


def test_integer_scores_are_independent_of_threads_and_batch(quantized, mnist):
    images = mnist.images[:700]
    scores = quantized.model.predict_scores(images, 3)
    assert (scores == quantized.model.predict_scores(images, 1)).all()
    assert (scores[5] == quantized.predict(images[5]).scores[0]).all()
    assert quantized.predict(images[:0]).scores.shape == (0, 10)


def test_quantized_model_survives_copy_and_pickle(quantized, mnist):
    images = mnist.images[:9]
    expected_scores = quantized.model.predict_scores(images, 1)
    for model in copy.deepcopy(quantized.model), pickle.loads(pickle.dumps(quantized.model)):
        assert (model.predict_scores(images, 1) == expected_scores).all()


def test_quantized_ensemble_round_trips_through_file(quantized, mnist, tmp_path):
    images = mnist.images[:20]
    mnistlm.combine([quantized, quantized]).save(tmp_path / "pair.safetensors")
    ensemble = mnistlm.load(tmp_path / "pair.safetensors")
    assert (ensemble.predict(images).scores == quantized.predict(images).scores).all()


def test_pruning_or_finetuning_returns_float_model(quantized, digits_npz_path, caplog):
    pruned = quantized.prune(0.3, digits_npz_path, criterion="magnitude", rounds=1, epochs=0)
    finetuned = mnistlm.train(start_from=quantized, data=digits_npz_path, epochs=1)
    assert not isinstance(pruned.model, QuantizedModel)
    assert not isinstance(finetuned.model, QuantizedModel)
    assert "gives a float model" in caplog.text


def test_onnx_export_accepts_ensemble_of_quantized_models(quantized, tmp_path):
    assert mnistlm.combine([quantized, quantized]).export(tmp_path / "net.onnx")["gap"] < 0.05


def test_dequantized_model_gives_similar_scores(quantized, mnist):
    images = mnist.images[:20]
    float_scores = dequantize_model(quantized.model).predict_scores(images, 1)
    assert 0 < np.abs(float_scores - quantized.predict(images).scores).max() < 0.05


def test_quantize_rejects_unsupported_bits(quantized):
    with pytest.raises(InputError, match="8, 4 or 2 bits, got 3"):
        quantized.quantize(3)


def test_quantize_rejects_ensemble(quantized):
    with pytest.raises(InputError, match="committee"):
        mnistlm.combine([quantized, quantized]).quantize()


def test_compression_rejects_ctc_model(tmp_path):
    reader = mnistlm.load("reader")
    for compress in (
        reader.quantize,
        lambda: reader.prune(0.5),
        lambda: reader.export(tmp_path / "reader.c"),
    ):
        with pytest.raises(InputError, match="reads whole lines"):
            compress()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, tensors: tensors["C1.weight"].fill(9), "more than 4 bits"),
        (lambda _, tensors: tensors["C1.scale"].fill(0), "C1.scale must be positive"),
        (lambda _, tensors: tensors.pop("C1.scale"), "C1.scale is missing"),
        (lambda _, tensors: tensors["C1.bias"].fill(1e20), "overflow"),
        (lambda header, _: header["rounding"]["grids"].pop("C1"), "grids"),
        (lambda header, _: header["rounding"]["grids"]["C1"].update(step=0), "step"),
        (lambda header, _: header.pop("rounding"), "as float32"),
    ],
)
def test_load_rejects_inconsistent_quantized_file(quantized, tmp_path, edit, message):
    quantized.save(tmp_path / "m.safetensors")
    path = write_edited_copy(tmp_path / "m.safetensors", tmp_path / "edited.safetensors", edit)
    with pytest.raises(InputError, match=message):
        load_model(path, allow_edited=True)


def test_cli_quantizes_evaluates_and_exports(run_cli_subprocess, trained_run_directory):
    result = run_cli_subprocess.json("quantize", trained_run_directory, "--bits", 2, "--out", "q")
    assert result["bits"] == 2
    assert run_cli_subprocess.json("evaluate", "q")["errors"] < 100
    assert "digits_classify" in run_cli_subprocess("export", "q", "--out", "digits.c").stdout
