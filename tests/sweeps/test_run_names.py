"""The names of a sweep's run directories are stable across releases, and tell specs apart."""

from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from helpers.random_networks import Problem, make_model, make_random_tensors

from mnistlm.models import MODEL_FILE, save_model
from mnistlm.spec import load_net
from mnistlm.sweeps.run_names import resolve_run_name

DATASET = SimpleNamespace(fingerprint="0123abcd-4567ef89", classes=("a", "b", "c"))
CLASSIFIER_SPEC = {
    "input": {"size": 24, "deslant": True},
    "layers": [
        {"name": "A", "type": "conv", "maps": 4, "kernel": 3, "padding": 1},
        {"type": "conv", "maps": 4, "kernel": 1, "connect": {"fan_in": 2}, "frozen": True},
        {"type": "add", "inputs": ["A", "conv2"]},
        {"type": "max-pool", "kernel": 2},
        {"type": "average-pool", "kernel": 2, "stride": 1},
        {"type": "subsample", "kernel": 2},
        {"type": "dropout"},
        {"type": "dropout", "rate": 0},
        {"type": "global-average-pool"},
        {"type": "dense", "units": 3},
    ],
    "train": {"rate": 0.01, "seed": 2, "validation": 100, "rescue": False, "momentum": 0},
    "hessian": {"patterns": 60},
    "distort": {"rotation": 5},
}
CTC_SPEC = {
    "input": {"size": [8, 64]},
    "loss": "ctc",
    "layers": [{"type": "conv", "maps": 4, "kernel": [8, 3], "stride": [1, 2]}],
    "strings": {"touching": 0},
}


def add_field_with_default(section):
    """Return `section` as a later release would hold it, with one more key."""
    new_field = ("new_key", float, 0.5)
    config = section.__struct_config__
    section_type = msgspec.defstruct(
        "Extended", [new_field], bases=(type(section),), kw_only=True, tag=config.tag
    )
    return section_type(**msgspec.structs.asdict(section))


def save_untrained_model(net, directory):
    tensors = make_random_tensors(np.random.default_rng(0), net.masks)
    images = np.zeros((1, *net.input_size), np.uint8)
    directory.mkdir()
    save_model(make_model(Problem(net, tensors, images, None)), directory / MODEL_FILE)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [(CLASSIFIER_SPEC, "61fc68077f35-seed2"), (CTC_SPEC, "0e481c1162dc-seed0")],
)
def test_run_name_matches_release_0_3_0(spec, expected, tmp_path):
    assert resolve_run_name(tmp_path, load_net(spec), DATASET) == expected


def test_run_name_ignores_new_keys_at_their_defaults(tmp_path):
    net = load_net(CTC_SPEC)
    extended_spec = msgspec.structs.replace(
        add_field_with_default(net.spec),
        layers=tuple(map(add_field_with_default, net.spec.layers)),
        train=add_field_with_default(net.spec.train),
        strings=add_field_with_default(net.spec.strings),
    )
    name = resolve_run_name(tmp_path, net, DATASET)
    assert resolve_run_name(tmp_path, replace(net, spec=extended_spec), DATASET) == name

    changed_spec = msgspec.structs.replace(extended_spec, new_key=0.0)
    assert resolve_run_name(tmp_path, replace(net, spec=changed_spec), DATASET) != name


@pytest.mark.parametrize("settings", [{"train.centre": False}, {"train.max_step": 0}])
def test_explicit_zero_does_not_reuse_run_with_default_value(settings, tmp_path):
    default_net = load_net(CLASSIFIER_SPEC)
    default_name = resolve_run_name(tmp_path, default_net, DATASET)
    save_untrained_model(default_net, tmp_path / default_name)
    assert resolve_run_name(tmp_path, load_net(CLASSIFIER_SPEC, settings), DATASET) != default_name


def test_explicit_zero_reuses_its_run_from_release_0_3_0(tmp_path):
    net = load_net(CLASSIFIER_SPEC, {"train.centre": False})
    save_untrained_model(net, tmp_path / "61fc68077f35-seed2")
    assert resolve_run_name(tmp_path, net, DATASET) == "61fc68077f35-seed2"
