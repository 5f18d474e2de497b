"""Conversion of Python arguments to the specs and settings that the loader takes."""

import json
import os
from collections.abc import Mapping
from typing import Any

from mnistlm.errors import InputError
from mnistlm.spec.loader import Settings


def build_settings(
    settings: Settings | None, *, distort: bool | None = None, **train_keys: object
) -> dict[str, Any]:
    """Return `settings`, overridden by `distort=False` and by each non-None `train_keys` value."""
    merged = dict(settings or {})
    merged |= {f"train.{key}": value for key, value in train_keys.items() if value is not None}
    validation = train_keys.get("validation")
    if isinstance(validation, float) and validation.is_integer():  # a count from the command line
        merged["train.validation"] = int(validation)
    if distort is not None and not distort:
        merged["distort.severity"] = 0
    return _to_builtin_types(merged)


def normalize_spec(spec: Any) -> Any:
    """Return a spec given as a mapping with built-in types only. Other values are unchanged."""
    if not isinstance(spec, Mapping):
        return spec
    if not spec:
        raise InputError("the spec: 'layers' is missing")
    return _to_builtin_types(spec)


def _to_builtin_types(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy as a TOML file would give it: without NumPy values, tuples or paths."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if not hasattr(value, "tolist"):
            raise InputError(f"a spec cannot hold a value of type {type(value).__name__}")
        return value.tolist()

    return json.loads(json.dumps(values, default=convert_value))
