"""The names of a sweep's run directories, which are hashes of a run's spec and data.

A sweep skips each run whose directory exists, so names must be stable from release to release.
Keys at their defaults are therefore not hashed, and a new key with a default changes no name.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from mnistlm.datasets import Dataset
from mnistlm.models import MODEL_FILE, load_model
from mnistlm.spec import Net, Spec
from mnistlm.spec.loader import flatten_settings, spec_to_dict

HASH_LENGTH = 12  # hexadecimal digits

# Keys that release 0.3.0 hashed unless they were 0, even at their defaults. Never add to these.
LEGACY_LAYER_KEYS = ("stride", "activation", "rate")
LEGACY_STRINGS_KEYS = (
    "data",
    "per_epoch",
    "replay",
    "touching",
    "slant",
    "ruling",
    "texture",
)
# Settings that release 0.3.0 did not hash, although they differ from the defaults.
LEGACY_UNHASHED_SETTINGS = (("train.centre", False), ("train.max_step", 0))

Setting = tuple[str, Any]  # a dotted key and its value


def resolve_run_name(sweep_directory: Path, net: Net, dataset: Dataset) -> str:
    """Return the name of the directory in `sweep_directory` that belongs to this run."""
    settings = list_hashed_settings(net.spec)
    legacy_settings = [setting for setting in settings if setting not in LEGACY_UNHASHED_SETTINGS]
    if legacy_settings != settings:
        # The legacy name is ambiguous, so it is used only if its model has this very spec.
        legacy_name = _compute_name(legacy_settings, net, dataset)
        model_path = sweep_directory / legacy_name / MODEL_FILE
        if model_path.exists():
            saved_spec = load_model(model_path).members[0].net.spec
            if list_hashed_settings(saved_spec) == settings:
                return legacy_name
    return _compute_name(settings, net, dataset)


def compute_invalid_run_name(message: str) -> str:
    """Return a name for a run whose spec is invalid. Its directory is never created."""
    return _compute_hash(message.encode())


def list_hashed_settings(spec: Spec) -> list[Setting]:
    """Return the settings that identify `spec`, in the order of its fields."""
    default_keys = set(_find_default_keys(spec))
    legacy_keys = {f"strings.{key}" for key in LEGACY_STRINGS_KEYS}
    for layer in spec.layers:
        legacy_keys |= {f"layers.{layer.name}.{key}" for key in LEGACY_LAYER_KEYS}
    hashed_settings = []
    for key, value in flatten_settings(spec_to_dict(spec)).items():
        is_omitted = value == 0 if key in legacy_keys else key in default_keys
        if not is_omitted:
            hashed_settings.append((key, value))
    return hashed_settings


def _find_default_keys(section: msgspec.Struct, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each value in `section` that equals its field's default."""
    for field in msgspec.structs.fields(section):
        key = prefix + field.encode_name
        value = getattr(section, field.name)
        if key == "layers":
            for layer in value:
                yield from _find_default_keys(layer, f"layers.{layer.name}.")
        elif isinstance(value, msgspec.Struct):
            yield from _find_default_keys(value, f"{key}.")
        elif value == field.default:
            yield key


def _compute_name(settings: list[Setting], net: Net, dataset: Dataset) -> str:
    identity = json.dumps([settings, dataset.fingerprint, dataset.classes]).encode()
    wirings = b"".join(node.wiring.links.tobytes() for node in net.nodes if node.wiring)
    return f"{_compute_hash(identity + wirings)}-seed{net.spec.train.seed}"


def _compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:HASH_LENGTH]
