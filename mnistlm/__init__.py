"""A fast, repeatable CPU trainer for LeCun-style convolutional networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mnistlm.errors import DivergedError, InputError, RunError, StopTraining

if TYPE_CHECKING:
    from mnistlm.api import (
        audit,
        combine,
        export,
        import_model,
        inspect,
        load,
        prune,
        quantize,
        read,
        sweep,
        train,
    )
    from mnistlm.ocr.results import Line, Page
    from mnistlm.prediction import Prediction
    from mnistlm.recogniser import Recogniser
    from mnistlm.training.description import describe
    from mnistlm.visualization.report import report

__version__ = "0.4.0.dev0"
__all__ = [
    "DivergedError",
    "InputError",
    "Line",
    "Page",
    "Prediction",
    "Recogniser",
    "RunError",
    "StopTraining",
    "audit",
    "combine",
    "describe",
    "export",
    "import_model",
    "inspect",
    "load",
    "prune",
    "quantize",
    "read",
    "report",
    "sweep",
    "train",
]
# The module that defines each public name, if it is not `mnistlm.api`.
_DEFINING_MODULES = {
    "Line": "ocr.results",
    "Page": "ocr.results",
    "Prediction": "prediction",
    "Recogniser": "recogniser",
    "describe": "training.description",
    "report": "visualization.report",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `mnistlm --help` does not import NumPy."""
    if name == "sklearn":
        return import_module("mnistlm.sklearn")
    if name not in __all__:
        raise AttributeError(f"module 'mnistlm' has no attribute '{name}'")
    module_name = _DEFINING_MODULES.get(name, "api")
    return getattr(import_module(f"mnistlm.{module_name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
