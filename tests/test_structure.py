"""The package's import rules, and the tables that must cover every type of layer."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path
from typing import get_args

import pytest
from helpers import reference

import mnistlm
from mnistlm import engine
from mnistlm.engine import abi, loss_hessians
from mnistlm.engine.compiler import loss_heads, lowering
from mnistlm.interop import onnx_graph
from mnistlm.models import operations
from mnistlm.models.quantized import model as quantized_model
from mnistlm.models.quantized import quant_params
from mnistlm.spec.layers import LAYER_TYPES
from mnistlm.spec.losses import LOSSES, LossName
from mnistlm.spec.schema import Train
from mnistlm.spec.values import Activation
from mnistlm.training.optimizers import OPTIMIZERS

PACKAGE_DIRECTORY = Path(mnistlm.__file__).parent
# A package may import only those before it. docs/architecture.md has the same list.
IMPORT_ORDER = [
    *("errors", "utils", "migration", "spec", "imaging", "datasets", "engine", "synthesis"),
    *("models", "ocr", "evaluation", "training", "sweeps", "curvature", "compression", "interop"),
    *("prediction", "recogniser", "visualization", "api", "sklearn", "cli", "__main__"),
]


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def find_imported_names(path):
    """Yield the dotted name of everything that a file imports, in functions too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.fixture(scope="module")
def imported_names():
    """By module. The root is left out, because it imports the whole API on demand."""
    paths = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    del paths["mnistlm"]
    return {module: set(find_imported_names(path)) for module, path in paths.items()}


@pytest.fixture(scope="module")
def import_graph(imported_names):
    """The package's own modules that each module imports."""
    graph = {}
    for module, names in imported_names.items():
        modules = {name if name in imported_names else name.rpartition(".")[0] for name in names}
        graph[module] = modules & imported_names.keys()
    return graph


def test_packages_import_only_earlier_packages(import_graph):
    def get_rank(module):
        return IMPORT_ORDER.index(module.split(".")[1])

    violations = [
        (module, imported)
        for module, imports in import_graph.items()
        for imported in imports
        if get_rank(imported) > get_rank(module)
    ]
    assert violations == []


def test_modules_have_no_import_cycle(import_graph):
    order = TopologicalSorter(import_graph).static_order()  # raises CycleError, naming the cycle
    assert set(order) == import_graph.keys()


def test_only_kernels_import_numba(imported_names):
    importers = [
        module
        for module, names in imported_names.items()
        if any(name.split(".")[0] == "numba" for name in names)
    ]
    assert all(module.startswith("mnistlm.engine.kernels.") for module in importers)


def test_engine_is_used_only_through_its_facade(imported_names):
    used = {
        name
        for module, names in imported_names.items()
        if not module.startswith("mnistlm.engine")
        for name in names
        if name.startswith("mnistlm.engine")
    }
    assert used == {f"mnistlm.engine.{name}" for name in engine.__all__}


@pytest.mark.parametrize(
    "table", [lowering.LOWERINGS, onnx_graph.LAYERS, operations.LOWERINGS, reference.LAYERS]
)
def test_consumer_covers_every_layer_type(table):
    assert table.keys() == LAYER_TYPES.keys()


@pytest.mark.parametrize(
    "table",
    [
        ("linear", *abi.ACTIVATIONS),
        onnx_graph.ACTIVATIONS,
        quant_params.ACTIVATIONS,
        reference.ACTIVATIONS,
    ],
)
def test_consumer_covers_every_activation(table):
    assert set(table) == set(get_args(Activation))


@pytest.mark.parametrize(
    "table",
    [
        LOSSES,
        (*abi.LOSSES, "ctc"),
        (*quantized_model.LOSSES, "ctc"),
        loss_heads.LOSS_HEADS,
        loss_hessians.LOSS_HESSIANS,
    ],
)
def test_consumer_covers_every_loss(table):
    assert set(table) == set(get_args(LossName))


def test_every_optimizer_name_has_a_class():
    assert set(OPTIMIZERS) == set(get_args(Train.__annotations__["optimizer"]))
