"""Upgrades the specs, model files and checkpoints of earlier releases to the current format.

Each migration maps plain dicts to plain dicts, and imports nothing from the package. The keys and
constants here describe released formats, so they must not follow later changes to the code.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec

# The keys that moved from [hessian] to [train] in format 2, with their defaults in format 1.
MOVED_HESSIAN_KEYS = {"centre": True, "max_step": 0.003}
# The behavior of format 1, which lacked these [train] keys.
V1_TRAIN_SETTINGS = {"balance": False, "precision": "float32"}
V1_IMAGE_KINDS = {"strokes": "writing", "objects": "objects", "scenes": "scenes"}
# A format 1 checkpoint's tensor group, and the format 2 group for the input means in it.
V1_CENTER_GROUPS = {"weights": "centres", "pending": "pending_centres"}
_V1_CENTER_TENSOR = re.compile(r"([01])/(weights|velocity|squares|curvature|pending)/(.*)\.centre")

# Indices into `_V1Form.low` and `_V1Form.high`.
PEAK_INDEX = 0
BORDER_MEAN_INDEX = 2
CENTER_INDICES = (3, 4)  # row, column
# Size-normalized, centered characters satisfy both of these, as fractions of the image's side.
MAX_CENTER_SPREAD = 0.5
MIN_BOX_HEIGHT = 0.5

# The bundled dataset, as format 2 records it.
V2_MNIST_NAME = "mnist"
V2_MNIST_FINGERPRINT = "f3639b56-fe3c2bd5-e4ca5f57-d43d5a64"
V2_MNIST_SIZE = (28, 28)
V2_MNIST_FRAMING = {
    "box": (20.0, 20.0),
    "centre": (14.0, 14.0),
    "by_mass": True,
    "stroke": 2.6,
    "low": (250.0, 6.0, 0.0, 13.4, 13.4, 21.0),
    "high": (255.0, 102.0, 9.0, 14.6, 14.6, 87.0),
}


class _V1Form(msgspec.Struct, forbid_unknown_fields=True):
    """The header key `form`, which `preparation` replaced. Pairs are (row, column)."""

    size: tuple[int, int]
    kind: str
    native: tuple[int, int]
    inner: tuple[int, int]
    box: tuple[float, float]
    centre: tuple[float, float]
    by_mass: bool
    stroke: float
    low: tuple[float, float, float, float, float, float]
    high: tuple[float, float, float, float, float, float]


def migrate_spec(values: dict[str, Any], optimizer: str | None = None) -> dict[str, Any]:
    """Move `hessian.centre` and `hessian.max_step` of a stored spec to `[train]`.

    They applied only to "diagonal-lm". `optimizer` overrides the spec's `train.optimizer`.
    """
    hessian = values.get("hessian")
    train = values.get("train", {})
    if not (isinstance(hessian, dict) and isinstance(train, dict)):
        return values
    moved = {key: value for key, value in hessian.items() if key in MOVED_HESSIAN_KEYS}
    if (optimizer or train.get("optimizer", "diagonal-lm")) == "diagonal-lm":
        train = train | {
            key: None if value == MOVED_HESSIAN_KEYS[key] else value for key, value in moved.items()
        }
    remaining = {key: value for key, value in hessian.items() if key not in moved}
    return values | {"train": train, "hessian": remaining}


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Apply `migrate_spec` to the dotted keys that release 0.3.0 stored in a run's run.json."""
    old_keys = {f"hessian.{key}": key for key in MOVED_HESSIAN_KEYS}
    hessian = {old_keys[key]: value for key, value in settings.items() if key in old_keys}
    train = migrate_spec({"hessian": hessian}, settings.get("train.optimizer"))["train"]
    remaining = {key: value for key, value in settings.items() if key not in old_keys}
    return remaining | {f"train.{key}": value for key, value in train.items()}


def migrate_header(header: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the header of a model file or a checkpoint from its `format_version`."""
    is_checkpoint = isinstance(header.get("model"), dict)
    if header["format_version"] == 1:
        if is_checkpoint:
            return _migrate_v1_checkpoint(header)
        return _migrate_members(header, _migrate_v1_model)
    if header["format_version"] == 2 and not is_checkpoint:
        return _migrate_members(header, _disable_v2_import_augmentation)
    return header


def migrate_tensors(tensors: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Rename a file's tensors. Format 1 stored input means as LAYER.centre in every group."""
    if format_version != 1:
        return tensors
    migrated = {}
    for name, tensor in tensors.items():
        match = _V1_CENTER_TENSOR.fullmatch(name)
        if not match:
            migrated[name] = tensor
            continue
        state_index, group, layer_name = match.groups()
        if group in V1_CENTER_GROUPS:
            migrated[f"{state_index}/{V1_CENTER_GROUPS[group]}/{layer_name}"] = tensor
    return migrated


def _migrate_members(
    header: dict[str, Any], migrate: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Apply `migrate` to a model's header, and to those of an ensemble's members."""
    members = msgspec.convert(header.get("members", []), list[dict[str, Any]])
    return migrate(header) | {"members": [migrate(member) for member in members]}


def _disable_v2_import_augmentation(header: dict[str, Any]) -> dict[str, Any]:
    """Set `distort.severity` to 0 in a model that release 0.3.0 imported from PyTorch.

    That release left the spec's augmentation in place, though the weights were not trained with
    it. Its only other models without a dataset fingerprint derive from format 1 files.
    """
    spec = header.get("spec")
    if header.get("trained_on") is not None or not isinstance(spec, dict):
        return header
    train = msgspec.convert(spec.get("train", {}), dict[str, Any])
    is_from_later_release = "divergence_check" in train
    is_from_format_1 = all(train.get(key) == value for key, value in V1_TRAIN_SETTINGS.items())
    if is_from_later_release or is_from_format_1:
        return header
    distort = msgspec.convert(spec.get("distort", {}), dict[str, Any])
    return header | {"spec": spec | {"distort": distort | {"severity": 0.0}}}


def _migrate_v1_checkpoint(header: dict[str, Any]) -> dict[str, Any]:
    origin = msgspec.convert(header.get("origin"), dict[str, Any])
    fingerprint = origin.get("fingerprint")
    default_data = V2_MNIST_NAME if fingerprint == V2_MNIST_FINGERPRINT else None
    groups_by_state = [
        groups + [V1_CENTER_GROUPS[group] for group in groups if group in V1_CENTER_GROUPS]
        for groups in msgspec.convert(header.get("arrays"), list[list[str]])
    ]
    return header | {
        "model": _migrate_v1_model(header["model"]) | {"trained_on": fingerprint},
        "arrays": groups_by_state,
        "origin": {
            "data": origin.get("data") or default_data,
            "options": {"label_column": origin.get("label_column")},
            "replay": origin.get("replay", False),
        },
    }


def _migrate_v1_model(header: dict[str, Any]) -> dict[str, Any]:
    form = msgspec.convert(header.get("form"), _V1Form)
    migrated = header | {"preparation": _convert_v1_form(form)}
    spec = header.get("spec")
    if isinstance(spec, dict):
        if isinstance(spec.get("train"), dict):
            spec = spec | {"train": V1_TRAIN_SETTINGS | spec["train"]}
        migrated["spec"] = migrate_spec(spec)
    return migrated


def _convert_v1_form(form: _V1Form) -> dict[str, Any]:
    """Return the `preparation` that preprocesses images as format 1 did."""
    sizes = {"size": form.size, "native": form.native, "inner": form.inner}
    framing = {key: getattr(form, key) for key in V2_MNIST_FRAMING}
    if framing == V2_MNIST_FRAMING and set(sizes.values()) == {V2_MNIST_SIZE}:
        return sizes | {
            "kind": "writing",
            "faintest": 250,
            "lightest_rim": 9,
            "knows_blank": False,
            "framing": framing,
        }
    kind = V1_IMAGE_KINDS.get(form.kind, form.kind)
    has_plain_background = kind != "scenes"
    migrated_framing = None
    if has_plain_background and _has_standard_v1_framing(form):
        migrated_framing = framing | {"close_crops": False, "wide_characters": True}
    elif kind == "writing" and _is_v1_form_centered(form):
        migrated_framing = framing | {"wide_characters": True}
    max_border_mean = _clip_to_uint8(form.high[BORDER_MEAN_INDEX])
    return sizes | {
        "kind": kind,
        "pixel_range": None,  # not recorded, so the model uses each dataset's own range
        "faintest": _clip_to_uint8(form.low[PEAK_INDEX]),
        "lightest_rim": max_border_mean if has_plain_background else None,
        "knows_blank": not has_plain_background,
        "framing": migrated_framing,
    }


def _has_standard_v1_framing(form: _V1Form) -> bool:
    """Return whether the training images were cleaned. Otherwise the framing was measured."""
    is_writing = form.kind != "objects"
    box_fraction = 20 / 28 if is_writing else 1
    box = [max(1.0, side * box_fraction) for side in form.size]
    stroke_width = 2.6 / 28 * min(form.size)
    if is_writing and form.size == V2_MNIST_SIZE:
        center = V2_MNIST_FRAMING["centre"]
    else:
        center = tuple((side - 1) / 2 for side in form.size)
    length_pairs = zip((*form.box, form.stroke), (*box, stroke_width), strict=True)
    has_standard_lengths = all(abs(actual - expected) < 1e-6 for actual, expected in length_pairs)
    return has_standard_lengths and form.centre == center and form.native == form.size


def _is_v1_form_centered(form: _V1Form) -> bool:
    is_centered = all(
        form.high[index] - form.low[index] <= MAX_CENTER_SPREAD * side
        for index, side in zip(CENTER_INDICES, form.size, strict=True)
    )
    return is_centered and form.box[0] >= MIN_BOX_HEIGHT * form.size[0]


def _clip_to_uint8(value: float) -> float:
    return min(max(value, 0), 255)
