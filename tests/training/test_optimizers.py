"""The optimizers' step sizes and default settings."""

import numpy as np
import pytest

import mnistlm
from mnistlm.spec import load_net
from mnistlm.training.optimizers.diagonal_lm import TARGET_TRACE, DiagonalLm

LAYERS = [
    {"type": "conv", "maps": 6, "kernel": 5, "stride": 2},
    {"type": "conv", "maps": 12, "kernel": 5, "stride": 2},
    {"type": "dense", "units": 60},
    {"type": "dense", "units": 10, "activation": "linear"},
]


def make_spec(settings=None, **sections):
    return load_net({"layers": LAYERS, **sections}, settings).spec


@pytest.mark.parametrize(
    ("sections", "settings", "expected"),
    [
        ({}, {}, ("auto", 0.8)),
        ({"train": {"momentum": 0.5}}, {"train.rate": 0.002}, ("auto", 0.5)),
        ({"train": {"rate": 0.002}, "hessian": {"damping": "auto"}}, {}, ("auto", 0.8)),
        ({"train": {"rate": 0.002}}, {}, (0.005, 0.9)),
        ({}, {"hessian.damping": 0.1}, (0.1, 0.9)),
        ({"train": {"optimizer": "sgd"}}, {}, (0.005, 0.9)),
    ],
)
def test_default_settings_apply_only_without_rate_or_damping(sections, settings, expected):
    spec = make_spec(settings, **sections)
    assert (spec.hessian.damping, spec.train.momentum) == expected


@pytest.mark.parametrize(
    ("optimizer", "expected"), [("diagonal-lm", (True, 0.004)), ("adam", (False, 0))]
)
def test_format_1_hessian_keys_apply_only_to_diagonal_lm(optimizer, expected):
    spec = make_spec(hessian={"centre": True, "max_step": 0.004}, train={"optimizer": optimizer})
    assert (spec.uses_centering, spec.max_step) == expected


@pytest.mark.parametrize("seed", range(5))
def test_relative_step_sizes_are_scale_invariant_with_fixed_trace(seed):
    rng = np.random.default_rng(seed)
    net = load_net({"layers": LAYERS})
    masks = {name: rng.random(mask.shape) < 0.8 for name, mask in net.masks.items()}
    curvature = {name: rng.lognormal(-4, 2, masks[name].shape).astype("f4") for name in masks}
    layer_scales = {node.name: 10 ** rng.uniform(-3, 3) for node in net.nodes}
    scales = {name: layer_scales[name.split(".")[0]] for name in masks}
    optimizer = DiagonalLm(net.spec)
    step_sizes = optimizer.compute_step_sizes(masks, curvature)
    scaled_curvature = {name: curvature[name] * scales[name] for name in masks}
    scaled_step_sizes = optimizer.compute_step_sizes(masks, scaled_curvature)
    trace = sum((step_sizes[name] * curvature[name]).sum() for name in masks)
    assert trace == pytest.approx(TARGET_TRACE, rel=1e-4)
    for name, mask in masks.items():
        assert not step_sizes[name][~mask].any()
        np.testing.assert_allclose(scaled_step_sizes[name] * scales[name], step_sizes[name], 1e-3)


def test_zero_curvature_gives_finite_step_sizes():
    net = load_net({"layers": LAYERS})
    curvature = {name: np.zeros(mask.shape, np.float32) for name, mask in net.masks.items()}
    step_sizes = DiagonalLm(net.spec).compute_step_sizes(net.masks, curvature)
    assert all(np.isfinite(tensor).all() for tensor in step_sizes.values())


def test_relative_damping_beats_fixed_damping_on_logistic_net(digits_npz_path):
    def count_errors(settings):
        spec = {"activation": "logistic", "layers": LAYERS}
        model = mnistlm.train(spec, data=digits_npz_path, epochs=8, settings=settings)
        return model.outcome.test_errors

    assert count_errors({}) < 0.6 * count_errors({"hessian.damping": 0.005})


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_first_order_optimizer_supports_centering_and_max_step(optimizer, digits_npz_path):
    def train(**train_keys):
        spec = {"layers": LAYERS, "train": {"optimizer": optimizer, **train_keys}}
        return mnistlm.train(spec, data=digits_npz_path, epochs=3)

    plain = train()
    centered = train(centre=True)
    assert centered.outcome.test_errors < min(100, 1.2 * plain.outcome.test_errors)
    assert not np.array_equal(plain.tensors["dense3.weight"], centered.tensors["dense3.weight"])
    bounded, frozen = (train(max_step=step).tensors["dense3.weight"] for step in (1e-6, 1e-9))
    assert 0 < abs(bounded - frozen).max() < 100e-6
