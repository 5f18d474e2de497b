"""The shapes, tensors and errors of the layers' keys."""

import numpy as np
import pytest

from mnistlm.errors import InputError
from mnistlm.spec import load_net
from mnistlm.spec.lint import find_ineffective_settings
from mnistlm.spec.loader import spec_to_dict

STEM = {"name": "stem", "type": "conv", "maps": 6, "kernel": 1}
CONV = {"name": "L", "type": "conv", "maps": 4, "kernel": 3}
AVERAGE_POOL = {"name": "L", "type": "average-pool", "kernel": 3, "stride": 4}
OUTPUT = {"name": "out", "type": "dense", "units": 10}


def make_net(*layers, **sections):
    """Return a net in which `layers` follow 6 channels of 8×9."""
    return load_net({"input": {"size": [8, 9]}, "layers": [STEM, *layers, OUTPUT], **sections})


@pytest.mark.parametrize(
    ("keys", "expected_padding", "expected_size"),
    [
        ({"padding": [1, 2]}, (1, 2, 1, 2), (8, 11)),
        ({"padding": [1, 2, 3, 0]}, (1, 2, 3, 0), (10, 9)),
        ({"padding": "same"}, (1, 1, 1, 1), (8, 9)),
        ({"padding": "same", "stride": 2}, (0, 1, 1, 1), (4, 5)),
        ({"padding": "same", "kernel": 4}, (1, 1, 2, 2), (8, 9)),
        ({"padding": "same", "kernel": 1, "stride": 2}, (0, 0, 0, 0), (4, 5)),
        ({"padding": "same", "dilation": [2, 3]}, (2, 3, 2, 3), (8, 9)),
        ({"dilation": 2}, (0, 0, 0, 0), (4, 5)),
    ],
)
def test_window_gives_padding_and_output_size(keys, expected_padding, expected_size):
    node = make_net(CONV | keys).nodes_by_name["L"]
    assert node.padding == expected_padding
    assert node.shape[1:] == expected_size


@pytest.mark.parametrize(
    ("keys", "expected_shapes"),
    [
        ({"groups": 2}, {"L.weight": (4, 3, 3, 3), "L.bias": (4,)}),
        ({"bias": False}, {"L.weight": (4, 6, 3, 3)}),
        ({"bias": "untied"}, {"L.weight": (4, 6, 3, 3), "L.bias": (4, 6, 7)}),
        ({"bias": False, "batch_norm": True}, {"L.weight": (4, 6, 3, 3), "L.bias": (4,)}),
    ],
)
def test_convolution_has_tensor_shapes(keys, expected_shapes):
    net = make_net(CONV | keys)
    assert net.nodes_by_name["L"].tensor_shapes == expected_shapes
    assert net.without_batch_norm().nodes_by_name["L"].tensor_shapes == expected_shapes


@pytest.mark.parametrize(
    ("keys", "expected_counts"),
    [
        ({"padding": 1}, [[9, 9, 9], [9, 9, 9]]),
        ({"padding": 1, "count_include_pad": False}, [[4, 6, 4], [6, 9, 6]]),
        ({"padding": "same"}, [[6, 9, 6], [6, 9, 6]]),
    ],
)
def test_average_pool_counts_padding_as_pytorch_or_keras(keys, expected_counts):
    node = make_net(AVERAGE_POOL | keys).nodes_by_name["L"]
    np.testing.assert_array_equal(node.get_window_counts(), expected_counts)


def test_layer_key_overrides_train_batch_norm():
    dense = {"name": "F", "type": "dense", "units": 5, "batch_norm": True}
    net = make_net(CONV | {"batch_norm": False}, dense, train={"batch_norm": True})
    assert net.batch_norm_layers == ["stem", "F"]
    assert not net.without_batch_norm().batch_norm_layers


def test_unset_keys_are_not_serialized():
    layers = spec_to_dict(make_net({"type": "max-pool", "kernel": 2}).spec)["layers"]
    assert layers[0].keys() == {*STEM, "activation", "frozen", "stride", "padding"}
    assert layers[1].keys() == {"name", "type", "kernel"}
    assert layers[2].keys() == {*OUTPUT, "activation", "frozen"}


def test_padding_value_without_padding_is_reported():
    (diagnostic,) = find_ineffective_settings(make_net(CONV | {"padding_value": -1}))[-1:]
    assert diagnostic.keys == ("layers.L.padding_value",)


@pytest.mark.parametrize(
    ("layers", "expected_message"),
    [
        ([CONV | {"groups": 4}], "groups must divide the 6 input channels, got 4"),
        ([CONV | {"groups": 3}], "groups must divide maps=4, got 3"),
        ([CONV | {"groups": 2, "connect": {"fan_in": 1}}], "connect requires groups=1"),
        ([CONV | {"dilation": 4}], "8×9 input, got 9×9 with its dilation"),
        ([CONV | {"padding": [1, 1, 1]}], "top, left, bottom, right"),
        ([CONV | {"padding": "sam"}], "mean 'same'"),
        ([CONV | {"padding": -1}], ">= 0"),
        ([CONV | {"batch_norm": True, "frozen": True}], "requires frozen=false"),
        ([CONV | {"batch_norm": True, "bias": "untied"}], "requires a tied bias"),
        ([AVERAGE_POOL | {"padding": 3}], "smaller than the 3×3 kernel"),
        ([CONV, {"type": "concat", "inputs": ["stem", "L"]}], "stem 6×8×9, L 4×6×7"),
        ([CONV, {"type": "multiply", "inputs": ["stem", "L"]}], "one of them 1×1"),
        ([{"type": "multiply", "inputs": ["stem"] * 3}], "expected 2 inputs, got 3"),
    ],
)
def test_invalid_layer_error_names_cause(layers, expected_message):
    with pytest.raises(InputError, match=expected_message):
        make_net(*layers)


def test_ctc_network_rejects_untied_bias():
    layers = [{"type": "conv", "maps": 3, "kernel": 28, "bias": "untied"}]
    with pytest.raises(InputError, match="loss 'ctc' requires a tied bias"):
        load_net({"loss": "ctc", "layers": layers})
