"""Saves and loads model files. Loading validates everything, as the kernels check no bounds."""

import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mnistlm.engine import Tensors
from mnistlm.errors import InputError
from mnistlm.imaging import PreprocessConfig
from mnistlm.models import container
from mnistlm.models.ensemble import AnyModel, Ensemble
from mnistlm.models.model import Model, Rollback, require_classifier
from mnistlm.models.quantized import QuantConfig, QuantizedModel
from mnistlm.models.quantized.serialization import decode_weights, encode_weights
from mnistlm.spec import Net, build_net
from mnistlm.spec.layers import Layer
from mnistlm.spec.loader import spec_to_dict
from mnistlm.spec.validation import parse_spec
from mnistlm.spec.wiring import Wiring
from mnistlm.utils.atomic_write import write_atomically
from mnistlm.utils.model_formats import reject_foreign_model

MODEL_FILE = "model.safetensors"
BUNDLED_MODELS = {path.stem: path for path in Path(__file__).parent.glob("bundled/*.safetensors")}


class ModelHeader(msgspec.Struct, omit_defaults=True):
    """The metadata of a model file.

    A single model has a `spec`. An ensemble has `members`, whose tensors' names are prefixed with
    "0/", "1/" and so on.
    """

    classes: tuple[str, ...]
    preparation: PreprocessConfig
    spec: dict[str, Any] | None = None
    is_pruned: bool = msgspec.field(default=False, name="pruned")
    trained_on: str | None = None  # the dataset's fingerprint
    rollbacks: tuple[Rollback, ...] = ()
    members: tuple["ModelHeader", ...] = ()
    quant_config: QuantConfig | None = msgspec.field(default=None, name="rounding")


def serialize_model(model: AnyModel) -> tuple[ModelHeader, Tensors]:
    """Return the header and the tensors that a model file stores."""
    if isinstance(model, Ensemble):
        return _serialize_ensemble(model)
    header = ModelHeader(
        classes=model.classes,
        preparation=model.preparation,
        spec=spec_to_dict(model.net.spec),
        is_pruned=model.is_pruned,
        trained_on=model.dataset_fingerprint,
        rollbacks=model.rollbacks,
    )
    wirings = {f"{node.name}.wiring": node.wiring.links for node in model.net.nodes if node.wiring}
    tensors = model.tensors | wirings
    if isinstance(model, QuantizedModel):
        header.quant_config = model.quant_config
        tensors |= encode_weights(model)
    return header, tensors


def deserialize_model(header: ModelHeader, tensors: Tensors) -> Model:
    """Validate and build a single model: the inverse of `serialize_model`."""

    def get_wiring(layer: Layer) -> Wiring:
        return Wiring(tensors.get(f"{layer.name}.wiring", np.empty(0)))

    net = build_net(parse_spec(header.spec or {}), get_wiring)
    _validate_header(header, net)
    scales: Tensors = {}
    if header.quant_config:
        float_weights, scales = decode_weights(net, header.quant_config, tensors)
        tensors = tensors | float_weights
    model = Model(
        net=net,
        tensors=validate_tensors(net.masks, tensors),
        classes=header.classes,
        preparation=header.preparation,
        is_pruned=header.is_pruned,
        dataset_fingerprint=header.trained_on,
        rollbacks=header.rollbacks,
    )
    if header.quant_config:
        require_classifier(model, "Quantization")
        return QuantizedModel.from_model(model, header.quant_config, scales)
    return model


def validate_tensors(masks: Tensors, tensors: Tensors) -> Tensors:
    """Return the tensors named in `masks`: finite, float32, and zero wherever the mask is False."""
    for name, mask in masks.items():
        tensor = container.require_tensor(tensors, name, "float32", mask.shape)
        if not np.isfinite(tensor).all():
            raise InputError(f"{name} contains NaN or infinity")
        if tensor[~mask].any():
            raise InputError(f"{name} has nonzero weights where its layer has no connection")
    return {name: tensors[name] for name in masks}


def model_to_bytes(model: AnyModel) -> bytes:
    return container.encode_file(*serialize_model(model))


def save_model(model: AnyModel, path: Path) -> None:
    write_atomically(path, model_to_bytes(model))


def find_model_file(name: str | os.PathLike[str]) -> Path:
    """Return the model file for a path, a run directory or, failing those, a bundled name."""
    reject_foreign_model(Path(name))
    path = Path(name) / MODEL_FILE if Path(name).is_dir() else Path(name)
    if not path.is_file():
        path = BUNDLED_MODELS.get(os.fspath(name), path)
    if not path.is_file():
        raise InputError(f"there is no model at {path}; 'mnistlm train' makes one")
    return path


def load_model(name: str | os.PathLike[str], allow_edited: bool = False) -> AnyModel:
    """Load what `find_model_file` finds. `allow_edited` accepts a wrong checksum."""
    path = find_model_file(name)
    header, tensors = container.read_file(path, ModelHeader, "model", allow_edited)
    try:
        if header.members:
            return _deserialize_ensemble(header, tensors)
        return deserialize_model(header, tensors)
    except InputError as error:
        raise InputError(f"{path} is not a valid model: {error}") from None


def _serialize_ensemble(ensemble: Ensemble) -> tuple[ModelHeader, Tensors]:
    member_headers = []
    tensors: Tensors = {}
    for index, member in enumerate(ensemble.members):
        member_header, member_tensors = serialize_model(member)
        member_headers.append(member_header)
        tensors |= container.add_prefix(f"{index}/", member_tensors)
    header = ModelHeader(ensemble.classes, ensemble.preparation, members=tuple(member_headers))
    return header, tensors


def _deserialize_ensemble(header: ModelHeader, tensors: Tensors) -> Ensemble:
    members = (
        deserialize_model(member_header, container.select_by_prefix(f"{index}/", tensors))
        for index, member_header in enumerate(header.members)
    )
    return Ensemble(tuple(members))


def _validate_header(header: ModelHeader, net: Net) -> None:
    """Raise InputError unless the header's classes and preprocessing match the network."""
    if net.class_count != len(header.classes):
        raise InputError(f"it has {net.class_count} outputs but {len(header.classes)} class names")
    net.validate_image_size(header.preparation.size)
    if net.channels != header.preparation.channels:
        raise InputError(
            f"input.channels is {net.channels}, but preparation.channels is "
            f"{header.preparation.channels}"
        )
