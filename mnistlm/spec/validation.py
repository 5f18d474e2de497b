"""Converts plain values to a `Spec`. An error names the key, its value and the nearest fix."""

import reprlib
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from mnistlm.errors import InputError
from mnistlm.spec.layers import LAYER_TYPES, Layer
from mnistlm.spec.schema import Spec
from mnistlm.spec.terminology import suggest_spec_term
from mnistlm.spec.values import Section

TOP_LEVEL = "the spec"  # the location of a top-level key, in error messages
SectionType = TypeVar("SectionType", bound=Section)


def parse_spec(values: dict[str, Any]) -> Spec:
    """Validate each key's name, type and range. `build_net` validates the graph."""
    layers = values.get("layers")
    if isinstance(layers, list | tuple):
        parsed_layers = [_parse_layer(layer, position) for position, layer in enumerate(layers, 1)]
        values = values | {"layers": parsed_layers}
    return _parse_section(values, Spec, TOP_LEVEL)


def _parse_layer(values: Any, position: int) -> Layer:
    if not isinstance(values, dict):
        raise InputError(f"layer {position}: expected a table of keys, got {reprlib.repr(values)}")
    location = f"layer {values.get('name', position)}"
    layer_type = values.get("type")
    if not isinstance(layer_type, str) or layer_type not in LAYER_TYPES:
        hint = suggest_spec_term(str(layer_type), LAYER_TYPES)
        if layer_type is None:
            raise InputError(f"{location}: 'type' is missing. {hint}")
        raise InputError(f"{location}: unknown type {reprlib.repr(layer_type)}. {hint}")
    layer_values = {key: value for key, value in values.items() if key != "type"}
    return _parse_section(layer_values, LAYER_TYPES[layer_type], location)


def _parse_section(
    values: dict[str, Any], section_type: type[SectionType], location: str
) -> SectionType:
    fields = {field.name: field for field in msgspec.structs.fields(section_type)}
    for key, value in values.items():
        if key not in fields:
            raise InputError(f"{location}: unknown key '{key}'. {suggest_spec_term(key, fields)}")
        _validate_value(value, fields[key].type, key, location)
    for key, field in fields.items():
        if field.required and key not in values:
            raise InputError(f"{location}: '{key}' is missing")
    return msgspec.convert(values, section_type)


def _validate_value(value: Any, annotation: Any, key: str, location: str) -> None:
    alternatives = [annotation, *get_args(annotation)]
    if isinstance(value, dict):
        nested_location = f"[{key}]" if location == TOP_LEVEL else f"{location}, {key}"
        for section_type in filter(_is_section_type, alternatives):
            _parse_section(value, section_type, nested_location)
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        literals = [option for option in alternatives if get_origin(option) is Literal]
        choices = [str(choice) for literal in literals for choice in get_args(literal)]
        is_choice = bool(choices) and (isinstance(value, str) or annotation in literals)
        hint = suggest_spec_term(str(value), choices) if is_choice else f"{error}."
        raise InputError(f"{location}: {key} cannot be {reprlib.repr(value)}. {hint}") from None


def _is_section_type(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)
