"""The layers that ONNX operators become. Every import also verifies itself with ONNX Runtime."""

import numpy as np
import pytest
from helpers.onnx_graphs import Graph, compute_logits, draw_images, list_layers
from onnx import TensorProto, helper

from mnistlm import InputError

TO_CHANNELS_FIRST = [0, 3, 1, 2]
TO_CHANNELS_LAST = [0, 2, 3, 1]


def import_between_convolutions(directory, add_operators, opset=17):
    """Import a 4-channel 6×7 convolution, then `add_operators`, then a dense layer."""
    graph = Graph("N", 1, 8, 9, opset=opset)
    features = graph.Conv("x", 4 * graph.draw(4, 1, 3, 3), graph.draw(4))
    graph.add_classifier(add_operators(graph, features))
    return graph.import_model(directory)


def test_channels_last_graph_matches_reference_evaluator(tmp_path):
    graph = Graph("N", 7, 9, 3)
    x = graph.Sub(graph.Div("x", 127.5), 1.0)
    x = graph.Transpose(graph.Pad(x, [0, 0, 2, 0, 0, 1, 0, 0]), perm=TO_CHANNELS_FIRST)
    x = graph.Transpose(graph.add_conv(x, 4, 3, 3, 2, strides=[2, 1]), perm=TO_CHANNELS_LAST)
    x = graph.Relu(graph.Add(graph.Mul(x, graph.draw(4)), graph.draw(4)))
    batch_size = graph.Slice(graph.Shape(x), [0], [1])
    x = graph.Reshape(x, graph.Concat(batch_size, [-1], axis=0))
    graph.Add(graph.MatMul(x, graph.draw(3 * 10 * 4, 5)), graph.draw(5))
    model = graph.import_model(tmp_path)
    assert list_layers(model) == ["conv relu", "dense"]
    assert model.spec["input"]["range"] == [-1, 1]
    assert model.spec["layers"][0]["padding"] == [0, 2, 1, 0]
    images = draw_images(model)
    np.testing.assert_allclose(compute_logits(model, images), graph.evaluate(images), atol=1e-4)


def draw_window_attributes(rng, kernel):
    attributes = {"strides": rng.integers(1, 4, len(kernel)).tolist()}
    if rng.random() < 0.3:
        return attributes | {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    return attributes | {"pads": rng.integers(0, np.tile(kernel, 2)).tolist()}


@pytest.mark.parametrize("seed", range(40))
def test_random_windows_match_onnx_runtime(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rank = 1 if seed % 4 == 0 else 2
    graph = Graph("N", 3, *rng.integers(20, 24, rank).tolist(), opset=19, seed=seed)
    x = "x"
    for op_type in rng.permutation(["Conv", "MaxPool", "AveragePool"]):
        if rank == 2 and rng.random() < 0.3:
            x = graph.Transpose(x, perm=[0, 1, 3, 2])
        if rng.random() < 0.4:
            pads = np.pad(rng.integers(0, 3, (2, rank)), [(0, 0), (2, 0)])
            x = graph.Pad(x, pads.ravel(), float(rng.choice([0, 0, -1])))
        kernel = rng.integers(2, 4, rank).tolist()
        attributes = draw_window_attributes(rng, kernel)
        attributes["strides"] = np.minimum(attributes["strides"], 2).tolist()
        if op_type == "Conv":
            groups = int(rng.choice([1, 3]))
            if "pads" in attributes:
                attributes["dilations"] = rng.integers(1, 3, rank).tolist()
            x = graph.add_conv(x, 3, 3 // groups, *kernel, group=groups, **attributes)
            x = graph.add_batch_norm(graph.Relu(x), 3)
            continue
        if "pads" in attributes:
            attributes["ceil_mode"] = int(rng.integers(2))
        if op_type == "AveragePool":
            attributes["count_include_pad"] = int(rng.integers(2))
        x = getattr(graph, op_type)(x, kernel_shape=kernel, **attributes)
    graph.Gemm(graph.Flatten(graph.GlobalAveragePool(x)), graph.draw(3, 4))
    assert len(graph.import_model(tmp_path).classes) == 4


def add_erf_gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


def add_halved_erf_gelu(g, x):
    return g.Mul(g.Mul(0.5, x), g.Add(1.0, g.Erf(g.Mul(x, 0.5**0.5))))


@pytest.mark.parametrize(
    ("add_operators", "activation"),
    [
        (add_erf_gelu, "gelu"),
        (add_halved_erf_gelu, "gelu"),
        (lambda g, x: g.Gelu(x), "gelu"),
        (lambda g, x: g.Mul(g.Sigmoid(x), x), "silu"),
        (lambda g, x: g.Clip(x, 0.0, 6.0), "relu6"),
        (lambda g, x: g.Min(g.Relu(x), 6.0), "relu6"),
        (lambda g, x: g.Clip(x, -1.0, 1.0), "relu6"),
        (lambda g, x: g.HardSigmoid(x), "relu6"),
        (lambda g, x: g.Clip(x, 0.0), "relu"),
        (lambda g, x: g.Max(0.0, x), "relu"),
        (lambda g, x: g.Clip(x, "", 0.5), "relu"),
        (lambda g, x: g.LeakyRelu(x), "leaky-relu"),
        (lambda g, x: g.Mul(g.Tanh(g.Mul(x, 2 / 3)), 1.7159), "scaled-tanh"),
        (lambda g, x: g.Sub(1.0, g.Tanh(g.Neg(x))), "tanh"),
        (lambda g, x: g.Sigmoid(g.Dropout(g.Cast(g.Identity(x), to=1))), "logistic"),
        (lambda g, x: g.Relu(g.add_batch_norm(x, 4)), "relu"),
        (lambda g, x: g.add_batch_norm(g.Relu(x), 4), "relu"),
    ],
)
def test_elementwise_operators_fold_into_one_activation(tmp_path, add_operators, activation):
    model = import_between_convolutions(tmp_path, add_operators, opset=20)
    assert list_layers(model) == [f"conv {activation}", "dense"]


def test_erfc_from_tf2onnx_becomes_gelu(tmp_path):
    graph = Graph("N", 4, 4)
    x = graph.Gemm(graph.Flatten("x"), graph.draw(16, 5))
    x = graph.Mul(graph.Mul(x, 0.5), graph.Erfc(graph.Mul(graph.Neg(x), 0.5**0.5)))
    graph.Gemm(x, graph.draw(5, 3))
    assert list_layers(graph.import_model(tmp_path)) == ["dense gelu", "dense"]


@pytest.mark.parametrize(
    ("add_operators", "merge_type"),
    [
        (lambda g, x: g.LeakyRelu(x, alpha=0.2), "add"),
        (lambda g, x: g.PRelu(x, g.draw(4, 1, 1)), "add"),
        (lambda g, x: g.HardSwish(x), "multiply"),
        (lambda g, x: g.Gelu(x, approximate="tanh"), "multiply"),
        (lambda g, x: g.Pow(x, 2.0), "multiply"),
        (lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, 1.702))), "multiply"),
    ],
)
def test_other_activation_is_composed_of_layers(tmp_path, add_operators, merge_type):
    model = import_between_convolutions(tmp_path, add_operators, opset=20)
    assert merge_type in list_layers(model)


def add_squeeze_and_excitation(g, x):
    gate = g.Sigmoid(g.MatMul(g.ReduceMean(x, axes=[2, 3], keepdims=0), g.draw(4, 4)))
    return g.Mul(g.Expand(g.Unsqueeze(gate, [2, 3]), g.Shape(x)), x)


def add_dense_block(g, x):
    branch = g.add_conv(g.Relu(g.add_batch_norm(x, 4)), 2, 4, 3, 3, pads=[1] * 4)
    return g.Concat(x, branch, x, axis=1)


def add_channel_shuffle(g, x):
    shuffled = g.Transpose(g.Reshape(x, [0, 2, 2, 6, 7]), perm=[0, 2, 1, 3, 4])
    return g.add_conv(g.Reshape(shuffled, [0, 4, 6, 7]), 2, 2, 1, 1, group=2)


def add_pool(g, x):
    return g.MaxPool(x, kernel_shape=[2, 2])


@pytest.mark.parametrize(
    ("add_operators", "expected_layers"),
    [
        (lambda g, x: g.Relu(add_pool(g, x)), ["conv relu", "max-pool"]),
        (lambda g, x: add_erf_gelu(g, add_pool(g, x)), ["conv", "max-pool", "subsample gelu"]),
        (lambda g, x: g.Relu(g.Neg(add_pool(g, x))), ["conv", "max-pool", "subsample relu"]),
        (
            lambda g, x: g.Tanh(g.Sub(x, g.Relu(x))),
            ["conv", "subsample relu", "subsample", "add tanh"],
        ),
        (lambda g, x: g.Relu(g.Add(x, g.draw(4, 6, 7))), ["conv relu"]),
        (lambda g, x: g.GlobalMaxPool(x), ["conv", "max-pool"]),
        (lambda g, x: g.ReduceMax(x, axes=[-1]), ["conv", "max-pool"]),
        (
            lambda g, x: g.ReduceMean(g.Reshape(x, [0, 4, -1]), axes=[2]),
            ["conv", "global-average-pool"],
        ),
        (
            lambda g, x: g.MatMul(g.Transpose(x, perm=TO_CHANNELS_LAST), g.draw(4, 2)),
            ["conv", "conv"],
        ),
        (lambda g, x: g.Slice(x, [1, 2], [3, 5], [1, 3]), ["conv"]),
        (add_squeeze_and_excitation, ["conv", "global-average-pool", "dense logistic", "multiply"]),
        (add_dense_block, ["conv", "subsample relu", "conv", "concat"]),
        (add_channel_shuffle, ["conv", "conv", "conv"]),
    ],
)
def test_block_becomes_expected_layers(tmp_path, add_operators, expected_layers):
    model = import_between_convolutions(tmp_path, add_operators)
    assert list_layers(model) == [*expected_layers, "dense"]


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_conv1d_reads_rows_or_columns_as_channels(tmp_path, is_channels_last):
    graph = Graph("N", 20, 6) if is_channels_last else Graph("N", 6, 20)
    x = graph.Transpose("x", perm=[0, 2, 1]) if is_channels_last else "x"
    x = graph.Relu(graph.add_conv(x, 4, 6, 3, pads=[2, 0], dilations=[2]))
    graph.add_classifier(graph.MaxPool(x, kernel_shape=[2], strides=[2]))
    model = graph.import_model(tmp_path)
    assert model.spec["layers"][0]["kernel"] == ([3, 6] if is_channels_last else [6, 3])
    images = draw_images(model)
    np.testing.assert_allclose(
        compute_logits(model, images), graph.evaluate(images / 255), atol=1e-4
    )


@pytest.mark.parametrize("batch_size", ["N", 1, 3])
def test_flat_input_takes_shape_of_its_reshape(tmp_path, batch_size, caplog):
    graph = Graph(batch_size, 36)
    x = graph.Reshape("x", [-1 if batch_size == "N" else batch_size, 1, 9, 4])
    graph.add_classifier(graph.add_conv(x, 2, 1, 3, 3))
    assert graph.import_model(tmp_path).spec["input"]["size"] == [9, 4]
    assert "9×4 greyscale" in caplog.text


def test_old_operator_set_reads_attributes_instead_of_inputs(tmp_path):
    graph = Graph(1, 1, 6, 6, opset=8)
    x = graph.Conv(graph.Pad("x", pads=[0, 0, 1, 1] * 2), graph.draw(2, 1, 3, 3))
    x = graph.Clip(graph.Add(x, graph.draw(2, 1, 1)), min=0.0, max=6.0)
    weight = graph.Reshape(graph.draw(2, 6, 6, 3), [72, 3])
    graph.Softmax(graph.Unsqueeze(graph.MatMul(graph.Flatten(x), weight), axes=[2]))
    assert list_layers(graph.import_model(tmp_path)) == ["conv relu6", "dense"]


def test_branch_on_shape_is_inlined(tmp_path):
    graph = Graph("N", 1, 4, 4)
    x = graph.GlobalAveragePool(graph.add_conv("x", 3, 1, 3, 3))

    def make_branch(op_type):
        output = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op_type, [x], [op_type])], op_type, [], [output])

    condition = graph.Equal(graph.Gather(graph.Shape(x), [3]), [1])
    graph.If(condition, then_branch=make_branch("Flatten"), else_branch=make_branch("Identity"))
    assert list_layers(graph.import_model(tmp_path)) == ["conv", "global-average-pool"]


@pytest.mark.parametrize(
    ("add_operators", "message"),
    [
        (lambda g, x: g.Elu(g.Softplus(x)), r"operators Softplus \(node 'softplus1'\), Elu \("),
        (lambda g, x: g.Sqrt(x), r"Sqrt \(node 'sqrt1'\): .* only on constants"),
        (lambda g, x: g.Erf(x), r"Erf \(node 'erf1'\): .* GELU"),
        (lambda g, x: g.Softmax(g.Flatten(x)), r"Softmax \(node 'softmax2'\): .* at the output"),
        (lambda g, x: g.Softmax(x, axis=1), "axis=1 must span all outputs"),
        (lambda g, x: g.Div(x, x), "input 1 must be a constant"),
        (lambda g, x: g.Mul(x, np.inf), "must be finite"),
        (lambda g, x: g.Cast(g.Cast(x, to=TensorProto.INT32), to=1), "to must be .*, got INT32"),
        (lambda g, x: g.Pad(x, [0, 0, 1, 1] * 2, mode="reflect"), "'pad1'.* got 'reflect'"),
        (lambda g, x: g.Pad(x, [0, 1, 0, 0] * 2), "only rows and columns can be padded"),
        (lambda g, x: g.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 2]), "attribute dilations"),
        (lambda g, x: g.ReduceMean(x, axes=[1]), r"axes \[1\] must be rows or columns"),
        (lambda g, x: g.Add(x, g.GlobalAveragePool(x)), "two tensors of one shape"),
        (lambda g, x: add_pool(g, g.Reshape(x, [0, 4, 7, 6])), "expected feature maps"),
        (lambda g, x: add_pool(g, g.Mul(x, g.draw(7))), "'mul1'.* one for each channel"),
    ],
)
def test_unsupported_node_is_refused_by_name(tmp_path, add_operators, message):
    with np.errstate(all="ignore"), pytest.raises(InputError, match=message):
        import_between_convolutions(tmp_path, add_operators)
