"""TFLite export, checked with LiteRT's reference kernels and, if it is installed, TFLite Micro."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import cycle
from typing import get_args

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from helpers.compressed_models import make_pruned_model, make_random_quantized_model
from helpers.random_networks import make_ctc_problem, make_model, make_random_problem
from scipy.special import expit, ndtr

import mnistlm
from mnistlm import Recogniser
from mnistlm.errors import InputError, RunError
from mnistlm.interop.tflite_export import (
    float_graph,
    int8_graph,
    model_file,
    run_tflite,
    serialize_tflite,
    verify_tflite,
)
from mnistlm.interop.tflite_export.requantization import Staircase, fit_requantization
from mnistlm.models import operations
from mnistlm.spec.values import Activation

SEEDS = [seed for seed in range(33) if seed % 7 != 6]  # the others deslant their input
CONV = {"type": "conv", "maps": 6, "kernel": 3, "padding": 1}
SAME_POOL = {"name": "P", "type": "average-pool", "kernel": 3, "stride": 1, "padding": "same"}
OUTPUT = {"type": "dense", "units": 10, "activation": "linear"}
# Each is a list of hidden layers, and the range of a 3-channel input.
EXACT_NETS = {
    "plain": ([CONV, {"type": "max-pool", "kernel": 2}, {"type": "dense", "units": 40}], [0, 1]),
    "no pixel represents zero": ([CONV], [-2, 2]),
    "descending range": ([{"type": "max-pool", "kernel": 2}, CONV], [1, -1]),
    "signed activations": (
        [CONV | {"activation": "linear"}, CONV | {"activation": "silu"}],
        [0, 1],
    ),
    "groups": ([CONV, CONV | {"groups": 2}, CONV | {"groups": 6, "dilation": 2}], [0, 1]),
    "untied bias": ([CONV | {"bias": "untied", "padding_value": -1}], [-1, 1]),
    "average pool": ([CONV, {"type": "average-pool", "kernel": 3, "padding": 1}], [0, 1]),
}


def make_small_model(layers, input_range=(0, 1), bits=None, **input_keys):
    input_table = {"size": 10, "channels": 3, "range": list(input_range), **input_keys}
    spec = {"input": input_table, "activation": "relu", "layers": [*layers, OUTPUT]}
    return make_pruned_model(spec, 1, bits)


@cache
def export_random_quantized_model(seed):
    """Return (model, problem, file), or skip a net that int8 operators cannot express."""
    model, problem = make_random_quantized_model(seed)
    try:
        return model, problem, serialize_tflite(model)
    except InputError as error:
        if not re.search("it multiplies the image|which is not int8", str(error)):
            raise
        pytest.skip(str(error))


def make_images(model, count):
    return np.random.default_rng(1).integers(0, 256, (count, *model.preparation.shape), np.uint8)


def multiply_as_tflite(accumulator, multiplier):
    """gemmlowp's rounding doubling high multiplication, then its rounding division."""
    mantissa, exponent = np.frexp(multiplier)
    product = (accumulator << max(exponent, 0)) * round(mantissa * 2**31)
    rounded = (product + 2**30) >> 31
    shift = max(-exponent, 0)
    return np.sign(rounded) * ((np.abs(rounded) + (1 << shift >> 1)) >> shift)


def test_graphs_cover_every_operation_and_activation():
    assert int8_graph.LAYERS.keys() == set(get_args(operations.OperationKind))
    assert float_graph.ACTIVATIONS.keys() == set(get_args(Activation))


@pytest.mark.parametrize("seed", SEEDS)
def test_float_outputs_match_reference(seed):
    problem = make_random_problem(seed)
    model = make_model(problem)
    outputs = run_tflite(serialize_tflite(model).content, problem.images)
    scores = model_file.SCORE_FUNCTIONS[problem.net.loss.score_type](outputs)
    expected = np.array(list(map(problem.reference.compute_scores, problem.images)))
    if problem.net.nodes[-1].codes is not None:
        scores += expected[:, :1] - scores[:, :1]
    np.testing.assert_allclose(scores, expected, 1e-3, 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_int8_outputs_match_integer_network(seed):
    model, problem, file = export_random_quantized_model(seed)
    outputs = run_tflite(file.content, problem.images)
    codes = model.predict_integer_scores(problem.images, 1)
    step = 256 if model.layers[-1].clip_range[1] > 255 else 1
    errors = np.abs(outputs / model.layers[-1].output_params.scale - codes) / step
    assert np.median(errors.max(axis=1)) < (1.51 if step > 1 else 1e-3)
    assert (outputs.argmax(axis=1) != codes.argmax(axis=1)).sum() <= 1


@pytest.mark.parametrize("seed", SEEDS)
def test_int8_file_follows_quantization_specification(seed):
    file = schema.ModelT.InitFromPackedBuf(export_random_quantized_model(seed)[2].content)
    (graph,) = file.subgraphs
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    assert {tensor.type for tensor in graph.tensors} == {
        schema.TensorType.INT8,
        schema.TensorType.INT32,
    }
    for operator in graph.operators:
        name = names[file.operatorCodes[operator.opcodeIndex].builtinCode]
        inputs = [graph.tensors[index] for index in operator.inputs]
        output = graph.tensors[operator.outputs[0]].quantization
        if name.endswith("CONV_2D"):
            x, weights, bias = (tensor.quantization for tensor in inputs)
            assert file.buffers[inputs[1].buffer].data.view(np.int8).min() >= -127
            assert not weights.zeroPoint.any()
            np.testing.assert_allclose(bias.scale, x.scale * weights.scale, 1e-6)
        elif name not in ("ADD", "SUB", "MUL", "CAST"):
            for x in filter(None, (tensor.quantization for tensor in inputs)):
                assert (x.scale, x.zeroPoint) == (output.scale, output.zeroPoint)


@pytest.mark.parametrize(("name", "bits"), list(zip(EXACT_NETS, cycle([8, 4, 2]))))
def test_int8_labels_equal_predict_for_nearly_tied_logits(name, bits):
    model = make_small_model(*EXACT_NETS[name], bits)
    images = make_images(model, 400)
    # Centered logits put many images near a decision boundary.
    bias_name = list(model.tensors)[-1]
    mean_logits = model.predict_integer_scores(images, 1).mean(axis=0)
    bias = model.tensors[bias_name] - mean_logits * model.layers[-1].output_params.scale
    model = replace(model, tensors=model.tensors | {bias_name: bias.astype(np.float32)})
    codes = model.predict_integer_scores(images, 1)
    assert (np.rint(codes / 256).argmax(axis=1) != codes.argmax(axis=1)).any()
    outputs = run_tflite(serialize_tflite(model).content, images)
    np.testing.assert_array_equal(outputs.argmax(axis=1), codes.argmax(axis=1))


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    "output_layer",
    [{"type": "global-average-pool"}, CONV | {"padding": 0, "activation": "linear"}],
    ids=["pool", "several positions"],
)
def test_output_layer_need_not_be_dense(output_layer, bits):
    layers = [CONV, output_layer]
    model = make_pruned_model({"input": {"size": 4}, "layers": layers}, 1, bits)
    file = serialize_tflite(model)
    images = make_images(model, 50)
    assert verify_tflite(model, file, images).differing_labels == 0
    if bits:
        steps = run_tflite(file.content, images) / (256 * model.layers[-1].output_params.scale)
        expected = (model.predict_integer_scores(images, 1) / 256).clip(-128, 127)
        np.testing.assert_allclose(steps, expected, rtol=0, atol=1.51)


def test_gelu_approximation_is_within_documented_error():
    x = np.linspace(-20, 20, 4001)
    squares = np.minimum(x**2, float_graph.GELU_MAX_SQUARE)
    approximation = x * expit(x * np.polyval(float_graph.GELU_COEFFICIENTS[::-1], squares))
    np.testing.assert_allclose(approximation, x * ndtr(x), rtol=0, atol=3e-5)


@pytest.mark.parametrize("seed", range(20))
def test_fitted_requantization_is_exact_if_weights_can_absorb_multiplier(seed):
    rng = np.random.default_rng(seed)
    gain = int(rng.integers(1, 16) << rng.integers(0, 5))
    shift = int(rng.integers(0, 16))
    offset = gain * int(rng.integers(-999, 999)) + (int(rng.integers(0, 256)) << shift)
    fit = fit_requantization(Staircase(gain, offset, shift), range(15, 0, -1))
    sums = np.arange((-(2 << shift) - offset) // gain, ((258 << shift) - offset) // gain + 2)
    expected = (gain * sums + offset + (1 << shift >> 1)) >> shift
    codes = multiply_as_tflite(fit.weight_factor * sums + fit.bias, fit.multiplier)
    np.testing.assert_array_equal(codes.clip(0, 255), expected.clip(0, 255))


@pytest.mark.parametrize("seed", SEEDS)
def test_tflite_micro_gives_same_outputs_as_litert(seed):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    _, problem, int8_file = export_random_quantized_model(seed)
    for file in serialize_tflite(make_model(problem)), int8_file:
        interpreter = runtime.Interpreter.from_bytes(file.content, arena_size=1 << 22)
        shape = interpreter.get_input_details(0)["shape"]
        images = problem.images[:6]
        for image, expected in zip(images, run_tflite(file.content, images), strict=True):
            pixels = image.reshape(shape).astype(int) - (128 if file is int8_file else 0)
            interpreter.set_input(pixels.astype(file.dtype), 0)
            interpreter.invoke()
            outputs = interpreter.get_output(0)[0].astype(float)
            if file is int8_file:
                params = interpreter.get_output_details(0)["quantization_parameters"]
                outputs = (outputs - params["zero_points"]) * params["scales"]
            np.testing.assert_allclose(outputs, expected, 1e-4, 1e-4)


def test_export_verifies_on_run_data(trained_run_directory, tmp_path, run_cli_subprocess):
    summary = run_cli_subprocess.json("export", trained_run_directory, "--out", "net.tflite")
    assert summary["dtype"] == "float32"
    assert summary["patterns"] == 500
    assert summary["differing_labels"] == 0
    assert summary["gap"] < 1e-4
    assert "CONV_2D" in summary["operators"]
    assert summary["file_bytes"] == (tmp_path / "net.tflite").stat().st_size


def test_export_without_data_verifies_on_random_images(tmp_path, caplog):
    model = replace(make_small_model([CONV], bits=8), classes=tuple('abcdefgh"é'))
    summary = Recogniser(model).export(tmp_path / "net.tflite")
    assert summary["patterns"] == 1000
    assert "random images" in caplog.text
    file = schema.ModelT.InitFromPackedBuf((tmp_path / "net.tflite").read_bytes())
    metadata = json.loads(file.buffers[file.metadata[0].buffer].data.tobytes())
    assert metadata["classes"] == list('abcdefgh"é')
    assert metadata["input_range"].startswith("pixel - 128")


def test_export_rejects_missing_data_argument(tmp_path):
    with pytest.raises(InputError, match="absent"):
        Recogniser(make_small_model([CONV])).export(tmp_path / "net.tflite", tmp_path / "absent")


def test_export_writes_nothing_if_labels_differ(tmp_path, monkeypatch):
    def run_with_two_wrong_labels(content, images):
        outputs = run_tflite(content, images)
        outputs[:2] *= -1
        return outputs

    monkeypatch.setattr(model_file, "run_tflite", run_with_two_wrong_labels)
    with pytest.raises(RunError, match="2 of 1,000 images"):
        Recogniser(make_small_model([CONV], bits=8)).export(tmp_path / "net.tflite")
    assert not list(tmp_path.iterdir())


def test_verification_rejects_float_file_of_another_model():
    model = make_small_model([CONV])
    other = serialize_tflite(make_small_model([CONV], (0, 2)))
    with pytest.raises(RunError, match="scores differ"):
        verify_tflite(model, other, make_images(model, 4))


def test_export_replaces_only_its_own_files(tmp_path):
    recogniser = Recogniser(make_small_model([{"type": "dense", "units": 200}]))
    path = tmp_path / "net.tflite"
    recogniser.export(path)
    recogniser.export(path)
    foreign = path.read_bytes().replace(b"mnistlm", b"convert")
    path.write_bytes(foreign)
    with pytest.raises(InputError, match="is not a TFLite file from mnistlm"):
        recogniser.export(path)
    assert path.read_bytes() == foreign


@pytest.mark.parametrize(
    ("layers", "keys", "message"),
    [
        ([CONV], {"channels": 1, "deslant": True}, "input.deslant"),
        ([CONV | {"name": "C"}], {"input_range": (1, 2)}, "layer C .* outside input.range"),
        ([SAME_POOL, {"type": "max-pool", "kernel": 14}], {"size": 28}, "layer P .* dense matrix"),
    ],
)
def test_unsupported_int8_model_is_refused_with_reason(layers, keys, message):
    with pytest.raises(InputError, match=message):
        serialize_tflite(make_small_model(layers, bits=8, **keys))


def test_export_rejects_ensemble_or_ctc_model(tmp_path):
    member = Recogniser(make_small_model([CONV]))
    with pytest.raises(InputError, match="TFLite export takes one net"):
        mnistlm.combine([member, member]).export(tmp_path / "net.tflite")
    with pytest.raises(InputError, match="reads whole lines"):
        Recogniser(make_model(make_ctc_problem(0))).export(tmp_path / "net.tflite")
