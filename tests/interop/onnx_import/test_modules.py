"""`import_model(module, example_input=x)`, compared with the module in float64."""

import copy

import numpy as np
import pytest
from helpers.onnx_graphs import compute_logits, draw_images, list_layers

import mnistlm
from mnistlm import InputError

torch = pytest.importorskip("torch")
nn = torch.nn
EXAMPLE_INPUT = torch.zeros(2, 3, 14, 15)


def make_conv_block(*arguments, activation=nn.ReLU, **options):
    conv = nn.Conv2d(*arguments, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), activation())


class Residual(nn.Sequential):
    def forward(self, x):
        return torch.relu(x + super().forward(x))


class Concatenation(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


class Excitation(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x.mean((2, 3))).view(x.size(0), -1, 1, 1).expand_as(x)


BLOCKS = {
    "resnet": lambda: [Residual(make_conv_block(8, 8, 3, 1, 1)), nn.MaxPool2d(3, 2, 1)],
    "mobilenet": lambda: [
        make_conv_block(8, 8, 3, 2, 1, groups=8, activation=nn.ReLU6),
        make_conv_block(8, 8, 1, activation=nn.Hardswish),
    ],
    "squeezenet": lambda: [
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Conv2d(8, 4, 1),
        Concatenation(nn.Conv2d(4, 4, 3, padding="same"), nn.GELU()),
    ],
    "densenet": lambda: [
        Concatenation(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=2, dilation=2)),
        nn.AvgPool2d(3, 2, 1),
        nn.Conv2d(12, 8, 1),
    ],
    "efficientnet": lambda: [
        make_conv_block(8, 8, 5, 1, 2, groups=8, activation=nn.SiLU),
        Excitation(nn.Linear(8, 2), nn.SiLU(), nn.Linear(2, 8), nn.Sigmoid()),
    ],
}


def make_module(block_name):
    torch.manual_seed(0)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5)]
    module = nn.Sequential(make_conv_block(3, 8, 3), *BLOCKS[block_name](), *head)
    module(torch.rand_like(EXAMPLE_INPUT))  # moves the running statistics off their defaults
    return module


@pytest.mark.parametrize("block_name", BLOCKS)
def test_imported_module_has_same_logits(block_name):
    module = make_module(block_name)
    model = mnistlm.import_model(module, example_input=EXAMPLE_INPUT, mean=0.5, std=0.2)
    images = draw_images(model)
    inputs = torch.tensor((images / 255 - 0.5) / 0.2).permute(0, 3, 1, 2)
    expected = module.double().eval()(inputs).detach().numpy()
    np.testing.assert_allclose(compute_logits(model, images), expected, atol=1e-5)


def test_import_leaves_modes_and_state_unchanged():
    module = make_module("resnet")
    module[0].eval()
    modes = [submodule.training for submodule in module.modules()]
    state = copy.deepcopy(module.state_dict())
    mnistlm.import_model(module, example_input=EXAMPLE_INPUT)
    with pytest.raises(InputError, match="PyTorch cannot export it for example_input"):
        mnistlm.import_model(module, example_input=torch.zeros(1, 2, 3))
    assert [submodule.training for submodule in module.modules()] == modes
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def test_layers_are_named_after_modules():
    module = nn.ModuleDict({"head": nn.Sequential(nn.Linear(12, 3))})
    module.forward = lambda x: module["head"](x.flatten(1))
    model = mnistlm.import_model(module, example_input=np.zeros((1, 3, 4), np.float32))
    assert list(model.tensors) == ["head_0.weight", "head_0.bias"]


def test_pruned_module_stays_pruned():
    from torch.nn.utils import prune

    module = prune.l1_unstructured(nn.Linear(16, 3, bias=False), "weight", amount=40)
    model = mnistlm.import_model(module, example_input=torch.zeros(1, 16)).model
    assert model.is_pruned
    assert model.nonzero_parameter_count == 8


def test_module_without_example_input_is_refused():
    with pytest.raises(InputError, match="Linear without example_input"):
        mnistlm.import_model(nn.Linear(2, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("spec", [None, "mlp"])
def test_torchscript_file_is_refused_with_working_conversion(tmp_path, spec):
    path = tmp_path / "net.pt"
    torch.jit.script(nn.Sequential(nn.Flatten(), nn.Linear(16, 3))).save(path)
    with pytest.raises(InputError, match=r"a TorchScript module.*torch\.jit\.load"):
        mnistlm.import_model(path, spec)
    model = mnistlm.import_model(torch.jit.load(path), example_input=torch.zeros(1, 4, 4))
    assert list_layers(model) == ["dense"]
