"""The input pixels that no output depends on."""

import numpy as np
import pytest
from helpers.random_networks import make_random_problem
from helpers.reference import ReferenceNetwork

from mnistlm.spec import apply_settings, load_net, load_spec
from mnistlm.spec.input_coverage import compute_used_pixel_mask, find_unused_pixels
from mnistlm.spec.summary import summarize_network

DENSE_OUTPUT = {"type": "dense", "units": 10}


def make_conv(kernel, stride=1):
    return {"type": "conv", "maps": 2, "kernel": kernel, "stride": stride}


def make_pool(kernel):
    return {"type": "max-pool", "kernel": kernel}


def make_net(size, *hidden_layers):
    return load_net({"input": {"size": size}, "layers": [*hidden_layers, DENSE_OUTPUT]})


def compute_pixel_influence(net):
    """Return bool [height, width]: where a large input changes the float64 reference's outputs."""
    tensors = {name: mask.astype(float) for name, mask in net.masks.items()}
    reference = ReferenceNetwork(net, tensors)
    blank_image = np.zeros(net.input_size if net.channels == 1 else (*net.input_size, 3))
    blank_outputs = reference.forward(blank_image)[0]
    influence = np.zeros(net.input_size, bool)
    for position in np.ndindex(net.input_size):
        image = blank_image.copy()
        image[position] = 1e12
        influence[position] = not np.array_equal(reference.forward(image)[0], blank_outputs)
    return influence


@pytest.mark.parametrize("seed", range(12))
def test_used_pixel_mask_matches_reference_on_random_graphs(seed):
    net = make_random_problem(seed).net
    settings = {"input.deslant": False, "input.range": [0, 1]}
    for node in net.nodes:
        if hasattr(node.layer, "activation"):
            settings[f"layers.{node.name}.activation"] = "linear"
    net = apply_settings(net, settings)
    influence = compute_pixel_influence(net)
    mask = compute_used_pixel_mask(net)
    if any(node.wiring for node in net.nodes):
        assert mask[influence].all()  # the mask does not distinguish channels
    else:
        assert (mask == influence).all()


def test_pool_that_drops_rows_is_reported():
    net = apply_settings(load_net("tiny"), {"input.size": 32})
    unused = find_unused_pixels(net)
    assert unused.rows == unused.columns == (28, 29, 30, 31)
    assert unused.pixel_count == 32 * 32 - 28 * 28
    assert unused.layers == ("S6",)
    assert "rows 28-31 and columns 28-31" in unused.format_message()
    assert summarize_network(net)["unused_pixels"]["count"] == unused.pixel_count


def test_padding_around_image_is_not_reported():
    net = apply_settings(load_net("tiny"), {"input.size": 32})
    assert find_unused_pixels(net, image_size=(24, 24)) is None


@pytest.mark.parametrize(
    "hidden_layers",
    [
        [make_conv(5, stride=2)],
        [make_conv(5, stride=4)],
        [make_conv(3), make_pool(2), make_conv(3), make_pool(2)],
    ],
)
def test_stride_remainder_is_not_reported(hidden_layers):
    net = make_net(28, *hidden_layers)
    assert not compute_used_pixel_mask(net).all()
    assert find_unused_pixels(net) is None


def test_large_remainder_of_one_stride_is_reported():
    assert find_unused_pixels(make_net(30, make_pool(8))).rows == tuple(range(24, 30))


def test_gaps_between_windows_are_reported():
    assert find_unused_pixels(make_net(7, make_conv(1, stride=2))).rows == (1, 3, 5)


@pytest.mark.parametrize(
    "preset", ["best", "default", "fashion", "fast", "oneill", "resnet", "simard", "tiny"]
)
def test_resized_preset_uses_every_pixel(preset):
    original = load_net(preset)
    for size in (30, 30), (31, 45), (32, 33), (47, 64):
        net = load_net(preset, {"input.size": size})
        assert compute_used_pixel_mask(net).all()
        unadapted = apply_settings(original, {"input.size": size})
        assert [node.shape for node in net.nodes] == [node.shape for node in unadapted.nodes]


def test_resized_preset_widens_only_necessary_windows():
    assert load_spec("tiny", {"input.size": 32}).widened_layers == ("S6",)
    assert load_spec("default", {"input.size": 32}).widened_layers == ()
    assert load_spec("fast", {"input.size": 28}).widened_layers == ()


def test_resized_preset_keeps_explicit_window():
    net = load_net("tiny", {"input.size": 32, "layers.S6.kernel": 3})
    assert net.nodes_by_name["S6"].kernel == (3, 3)
    assert find_unused_pixels(net) is not None
