"""Export to and import from real PyTorch modules."""

from typing import get_args

import numpy as np
import pytest
from helpers.random_networks import (
    are_weights_identical,
    assert_close,
    make_model,
    make_random_problem,
)

import mnistlm
from mnistlm import InputError, Recogniser
from mnistlm.spec.layers import LAYER_TYPES
from mnistlm.spec.values import Activation

torch = pytest.importorskip("torch")
nn = torch.nn


def to_channels_first(images):
    return torch.tensor(np.moveaxis(images.reshape(*images.shape[:3], -1), 3, 1))


def make_conv_spec(channels, **keys):
    return {"type": "conv", "maps": channels, "kernel": 3, "padding": 1, **keys}


def randomize_batch_norms(module):
    for norm in module.modules():
        if hasattr(norm, "running_var"):
            for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
                nn.init.uniform_(tensor, 0.2, 1.5)
    return module.eval()


def assert_same_logits(model, module, images, mean=0.0, std=1.0):
    mean, std = (torch.tensor(values).reshape(-1, 1, 1) for values in (mean, std))
    expected = module((to_channels_first(images) / 255 - mean) / std).detach()
    actual = model.activations(images)[model.spec["layers"][-1]["name"]]
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


def test_torch_export_covers_every_layer_type_and_activation():
    from mnistlm.interop import torch_export

    assert torch_export.LAYERS.keys() == LAYER_TYPES.keys()
    assert set(torch_export.ACTIVATIONS) == set(get_args(Activation))


@pytest.mark.parametrize("seed", range(48))
def test_torch_module_matches_reference_outputs_and_gradients(seed):
    problem = make_random_problem(seed, sample_count=3)
    reference = problem.reference
    module = Recogniser(make_model(problem)).to_torch().double()
    outputs = module(to_channels_first(problem.images).double() / 255)
    features, traces = zip(*map(reference.forward, problem.images), strict=True)
    expected = np.array(features)
    feature_gradients = np.ones_like(features)
    if reference.codes is not None:
        differences = expected[:, None] - reference.codes
        expected = -np.square(differences).sum(axis=2)
        feature_gradients = -2 * differences.sum(axis=1)
    np.testing.assert_allclose(outputs.detach(), expected, 1e-6, 1e-7)
    outputs.sum().backward()
    expected_gradient = sum(map(reference.backward, traces, feature_gradients))
    gradients = {name: parameter.grad.numpy() for name, parameter in module.named_parameters()}
    assert_close(gradients, reference.unflatten(expected_gradient), 1e-6)


def test_training_in_torch_preserves_pruning_mask(trained_run_directory, mnist, caplog):
    images, labels = mnist.images[:64], mnist.labels[:64]
    model = mnistlm.load(trained_run_directory)
    weight = model.tensors["F3.weight"]
    model = model.with_tensors({"F3.weight": weight * (weight > 0)}, pruned=True)
    tensors_before = model.tensors
    module = model.to_torch()
    logits = module(torch.tensor(images))
    nn.functional.cross_entropy(logits, torch.tensor(labels).long()).backward()
    torch.optim.Adam(module.parameters()).step()
    trained = model.with_tensors(module.state_dict())
    assert are_weights_identical(model.tensors, tensors_before)
    assert not caplog.records
    expected = module(torch.tensor(images)).softmax(1).detach()
    np.testing.assert_allclose(trained.predict(images).scores, expected, atol=1e-5)


def test_import_handles_batch_norm_before_and_after_activations(tmp_path, mnist):
    from safetensors.torch import save_file

    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU()]
    for _ in range(4):  # so that the module indices have two digits
        layers += [nn.Conv2d(4, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(784, 6), nn.ReLU(), nn.BatchNorm1d(6), nn.Linear(6, 10)]
    module = randomize_batch_norms(nn.Sequential(*layers))
    path = tmp_path / "net.safetensors"
    save_file(nn.DataParallel(module).state_dict(), path)
    layer_specs = [make_conv_spec(4, stride=2), *[make_conv_spec(4)] * 4]
    layer_specs += [{"type": "dense", "units": 6}, {"type": "dense", "units": 10}]
    with pytest.raises(InputError, match=r"module\.17 follows.*subsample"):
        mnistlm.import_model(path, {"layers": layer_specs})
    layer_specs.insert(-1, {"type": "subsample", "kernel": 1, "activation": "linear"})
    model = mnistlm.import_model(path, {"layers": layer_specs}, mean=0.13, std=0.31)
    assert_same_logits(model, module, mnist.images[:20], 0.13, 0.31)


class ResidualNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 3, 3, 1, 1)
        self.bn1 = nn.BatchNorm2d(3, eps=0.1)
        self.conv2 = nn.Conv2d(3, 3, 3, 1, 1)
        self.bn2 = nn.BatchNorm2d(3, eps=0.1)
        self.fc = nn.Linear(3, 2)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return self.fc((x + y).relu().mean((2, 3)))


class PreactivationNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn1 = nn.BatchNorm2d(3)
        self.conv1 = nn.Conv2d(3, 3, 3, 1, 1)
        self.bn2 = nn.BatchNorm2d(3)
        self.conv2 = nn.Conv2d(3, 3, 3, 1, 1)
        self.fc = nn.Linear(3, 2)

    def forward(self, x):
        y = self.conv2(self.bn2(self.conv1(self.bn1(x).relu())).relu())
        return self.fc((x + y).relu().mean((2, 3)))


COLOR_IMAGES = np.random.default_rng(0).integers(0, 256, (5, 12, 12, 3), np.uint8)


def make_residual_spec(*first_layers):
    layers = [
        *first_layers,
        make_conv_spec(3),
        make_conv_spec(3, name="branch", activation="linear"),
        {"type": "add", "inputs": ["input", "branch"], "activation": "relu"},
        {"type": "global-average-pool"},
        {"type": "dense", "units": 2},
    ]
    return {"input": {"size": 12, "channels": 3}, "layers": layers}


def test_import_reads_color_net_from_training_checkpoint(tmp_path):
    torch.manual_seed(0)
    module = randomize_batch_norms(ResidualNet())
    optimizer = torch.optim.Adam(module.parameters())
    checkpoint = {"epoch": 3, "net": module.state_dict(), "adam": optimizer.state_dict()}
    torch.save(checkpoint, tmp_path / "last.pt")
    scaling = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]}
    model = mnistlm.import_model(tmp_path / "last.pt", make_residual_spec(), epsilon=0.1, **scaling)
    model.save(tmp_path / "model.safetensors")
    assert_same_logits(
        mnistlm.load(tmp_path / "model.safetensors"), module, COLOR_IMAGES, **scaling
    )


def test_import_uses_state_dict_order_for_preactivation_block():
    torch.manual_seed(0)
    module = randomize_batch_norms(PreactivationNet())
    with pytest.raises(InputError, match=r"bn1 follows.*subsample"):
        mnistlm.import_model(module.state_dict(), make_residual_spec())
    norm_layer = {"name": "norm", "type": "subsample", "kernel": 1, "activation": "relu"}
    spec = make_residual_spec(norm_layer)
    model = mnistlm.import_model(module.state_dict(), spec, modules={"norm": "bn1"})
    assert_same_logits(model, module, COLOR_IMAGES)


def test_import_rejects_pickled_module(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "module.pt")
    with pytest.raises(InputError, match="state_dict"):
        mnistlm.import_model(tmp_path / "module.pt", make_residual_spec())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_import_converts_other_float_types(trained_run_directory, tmp_path, dtype):
    from safetensors.torch import save_file

    model = mnistlm.load(trained_run_directory)
    state = model.to_torch().to(dtype).state_dict()
    save_file(state, tmp_path / "net.safetensors")
    tensors = mnistlm.import_model(tmp_path / "net.safetensors", model.spec).tensors
    for name, expected in state.items():
        np.testing.assert_array_equal(tensors[name], expected.float().numpy())
