"""Loads spec files and presets, applies `--set` overrides, and serializes specs."""

import os
import re
import tomllib
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from mnistlm.errors import InputError, format_suggestion
from mnistlm.migration import migrate_spec
from mnistlm.spec.input_coverage import cover_whole_input
from mnistlm.spec.network import Net, build_net, compute_rate_scale, get_default_layer_name
from mnistlm.spec.schema import Spec, Train
from mnistlm.spec.validation import parse_spec
from mnistlm.spec.values import to_pair
from mnistlm.spec.wiring import read_wiring
from mnistlm.utils.model_formats import reject_foreign_model

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
MAX_SPEC_BYTES = 1 << 20
MAX_QUOTED_CHARACTERS = 120  # of the line with a TOML syntax error
# For a "diagonal-lm" spec that gives neither a learning rate nor a fixed damping.
DEFAULT_SETTINGS = {"hessian.damping": "auto", "train.momentum": 0.8, "train.warmup": 0.1}
KRONECKER_SETTINGS = {"hessian.patterns": 256, "hessian.per_epoch": 4, "train.warmup": 0.1}
_LEADING_DECIMAL_POINT = r"(?:^|(?<=[-\[, ]))\.(?=\d)"  # as in .5, which TOML does not allow

Settings = Mapping[str, Any]  # values by dotted key, such as "train.rate" or "layers.C1.maps"
SpecSource = str | os.PathLike[str] | dict[str, Any]  # a preset's name, a path, or parsed TOML


@dataclass(frozen=True)
class LoadedSpec:
    """A network, with what its source contained and what loading adapted to the settings."""

    net: Net
    written_keys: frozenset[str]  # the source's dotted keys, except those of its layers
    retuned: dict[str, float]  # by dotted key: rates that followed the batch size or optimizer
    widened_layers: tuple[str, ...]  # of a resized preset: those whose kernel or stride changed


def is_preset(source: SpecSource) -> bool:
    return isinstance(source, str) and source in PRESETS


def find_spec_file(name: str | os.PathLike[str]) -> Path:
    """Return the file for a preset's name or a path. A preset takes precedence over a file."""
    path = PRESETS[str(name)] if is_preset(name) else Path(name)
    reject_foreign_model(path)
    if not path.is_file():
        hint = format_suggestion(str(name), PRESETS)
        raise InputError(f"'{name}' is not a spec file or a preset. {hint}")
    return path


def read_spec_text(path: Path) -> str:
    if path.stat().st_size > MAX_SPEC_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_SPEC_BYTES >> 20} MB for a spec")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save the spec as UTF-8") from None


def load_spec(source: SpecSource, settings: Settings | None = None) -> LoadedSpec:
    """Load a preset, a spec file or a dict, with `settings` applied.

    Only a preset adapts to the settings: its learning rate follows the batch size and the
    optimizer, and its windows follow the input size.
    """
    settings = settings or {}
    if isinstance(source, dict):
        return _load_values(source, settings, Path(), adapt=False)
    path = find_spec_file(source)
    text = read_spec_text(path)
    try:
        return _load_values(tomllib.loads(text), settings, path.parent, adapt=is_preset(source))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        quoted_line = _quote_error_line(text, error)
        raise InputError(f"{source} is not valid TOML: {error}{quoted_line}") from None
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def load_net(source: SpecSource, settings: Settings | None = None) -> Net:
    """Return the network of `load_spec`."""
    return load_spec(source, settings).net


def apply_settings(net: Net, settings: Settings) -> Net:
    """Return `net` with `settings` applied, and nothing else adapted."""
    values = spec_to_dict(net.spec)
    _set_dotted_keys(values, settings)
    return net.with_spec(parse_spec(values))


def validate_net(net: Net) -> None:
    """Raise InputError if a model of `net` could be saved, but not loaded.

    `Net.with_class_count`, `with_width` and `with_spec` do not check the range of each key. This
    serializes and parses the spec exactly as a model file does.
    """
    try:
        apply_settings(net, {})
    except InputError as error:
        raise InputError(
            f"the net for {net.class_count:,} classes exceeds a limit of the spec: {error}"
        ) from None


def parse_value(text: str) -> Any:
    """Parse a command-line value as TOML. Text that is not valid TOML is a string."""
    try:
        return tomllib.loads(f"value = {re.sub(_LEADING_DECIMAL_POINT, '0.', text)}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def parse_setting(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE into (dotted key, value)."""
    key, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"expected KEY=VALUE, such as train.rate=0.01, got '{text}'")
    return key.strip(), parse_value(value.strip())


def spec_to_dict(spec: Spec) -> dict[str, Any]:
    """Convert to lists and dicts. Keys that are None are omitted, since TOML has no null."""
    return _drop_null_values(msgspec.to_builtins(spec))


def spec_to_toml(spec: Spec, wiring_path: Path | None = None) -> str:
    """Format as TOML. `wiring_path`, a model file, replaces each `connections` layer's file."""
    import tomli_w

    values = spec_to_dict(spec)
    for layer in values["layers"]:
        if wiring_path and "file" in layer:
            layer["file"] = str(wiring_path)
    return tomli_w.dumps(values, multiline_strings=True)


def flatten_settings(values: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten the result of `spec_to_dict` to dotted keys, with layers keyed by name."""
    if prefix == "layers":
        values = {layer["name"]: layer for layer in values}
    if not isinstance(values, dict):
        return {prefix: values}
    settings: dict[str, Any] = {}
    for key, value in values.items():
        settings |= flatten_settings(value, f"{prefix}.{key}" if prefix else key)
    return settings


def _load_values(
    values: dict[str, Any], settings: Settings, directory: Path, adapt: bool
) -> LoadedSpec:
    """Load parsed TOML. Wiring files are relative to `directory`. `adapt` is true for a preset."""
    values = migrate_spec(values, settings.get("train.optimizer"))
    written_settings = flatten_settings({k: v for k, v in values.items() if k != "layers"})
    overridden_values = deepcopy(values)
    defaults = _get_default_settings(written_settings, settings)
    _set_dotted_keys(overridden_values, {**defaults, **settings})
    spec = parse_spec(overridden_values)
    preset = parse_spec(values) if adapt else None
    if preset:
        spec = replace(spec, train=_rescale_rates(spec.train, preset.train, settings))
    net = build_net(spec, lambda layer: read_wiring(directory / layer.file, str(layer.name)))
    adapted_net = _adapt_windows(net, preset, settings) if preset else net
    return LoadedSpec(
        net=adapted_net,
        written_keys=frozenset(written_settings),
        retuned=_find_retuned_rates(net.spec.train, written_settings, settings),
        widened_layers=tuple(
            node.name for node in adapted_net.nodes if node.layer not in net.spec.layers
        ),
    )


def _get_default_settings(written_settings: Settings, settings: Settings) -> dict[str, Any]:
    """Return the optimizer's defaults for the keys that a spec and its overrides do not set.

    A learning rate is tuned for one damping, so a spec that contains a rate keeps the schema's
    fixed damping. A rate in `settings`, as from a sweep, changes nothing else.
    """
    explicit_settings = {**written_settings, **settings}
    implied_damping = None if "train.rate" in written_settings else "auto"
    damping = explicit_settings.get("hessian.damping", implied_damping)
    optimizer = explicit_settings.get("train.optimizer", "diagonal-lm")
    defaults: Settings = {}
    if optimizer == "kronecker-lm":
        defaults = KRONECKER_SETTINGS
    elif optimizer == "diagonal-lm" and damping == "auto":
        defaults = DEFAULT_SETTINGS
    return {key: value for key, value in defaults.items() if key not in explicit_settings}


def _adapt_windows(net: Net, preset: Spec, settings: Settings) -> Net:
    """Make a resized preset read its whole input, keeping the windows that `settings` gives."""
    if net.input_size == to_pair(preset.input.size) or "layers" in settings:
        return net
    fixed_layers = {
        name
        for name in net.nodes_by_name
        if f"layers.{name}.kernel" in settings or f"layers.{name}.stride" in settings
    }
    return cover_whole_input(net, fixed_layers)


def _find_retuned_rates(
    train: Train, written_settings: Settings, settings: Settings
) -> dict[str, float]:
    """Return the rates in `train` that changed because of the batch size or the optimizer."""
    defaults = Train()

    def is_changed(key: str) -> bool:
        return getattr(train, key) != written_settings.get(f"train.{key}", getattr(defaults, key))

    changed_keys = [key for key in ("weight_decay", "min_rate") if is_changed(key)]
    if written_settings.get("train.rate"):
        is_rate_changed = is_changed("rate")
    else:
        is_rate_changed = is_changed("batch_size") or is_changed("optimizer")
    if is_rate_changed:
        changed_keys.insert(0, "rate")
    return {
        f"train.{key}": getattr(train, key)
        for key in changed_keys
        if f"train.{key}" not in settings
    }


def _rescale_rates(train: Train, preset: Train, settings: Settings) -> Train:
    """Adapt a preset's rates to the batch size and optimizer of `train`, unless they are set."""
    scale = compute_rate_scale(train.batch_size, preset.batch_size)
    is_same_optimizer = train.optimizer == preset.optimizer
    rescaled = {
        "rate": preset.rate * scale if is_same_optimizer and preset.rate else None,
        "min_rate": preset.min_rate * scale if is_same_optimizer else 0.0,
        "weight_decay": preset.weight_decay * scale,
    }
    changes = {key: value for key, value in rescaled.items() if f"train.{key}" not in settings}
    return replace(train, **changes)


def _quote_error_line(text: str, error: Exception) -> str:
    """Return ": LINE" for a TOML error, escaping non-ASCII spaces and quotation marks."""
    match = re.search(r"at line (\d+)", str(error))
    if not match:
        return ""
    line = text.split("\n")[int(match[1]) - 1]
    return f": {line[:MAX_QUOTED_CHARACTERS]!a}"


def _set_dotted_keys(values: dict[str, Any], settings: Settings) -> None:
    """Write `settings` into the nested `values`, in place."""
    for dotted_key, value in settings.items():
        *parent_keys, leaf_key = dotted_key.split(".")
        container: Any = values
        for key in parent_keys:
            if isinstance(container, list):
                container = _find_layer_values(container, key)
            else:
                container = container.setdefault(key, {})
            if not isinstance(container, list | dict):
                raise InputError(f"cannot set {dotted_key}: '{key}' has no keys")
        if isinstance(container, list):
            raise InputError(
                f"cannot set {dotted_key}: expected a layer's key, as in layers.C1.maps"
            )
        container[leaf_key] = value


def _find_layer_values(layers: list[Any], name: str) -> dict[str, Any]:
    layers_by_name = {
        str(layer.get("name", get_default_layer_name(layer.get("type"), position))): layer
        for position, layer in enumerate(layers, 1)
        if isinstance(layer, dict)
    }
    if name not in layers_by_name:
        raise InputError(f"there is no layer '{name}'. {format_suggestion(name, layers_by_name)}")
    return layers_by_name[name]


def _drop_null_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_null_values(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_drop_null_values(item) for item in value]
    return value
