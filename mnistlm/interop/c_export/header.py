"""The header: public names, signatures, and the documentation of how to use them."""

import textwrap
from dataclasses import dataclass

import numpy as np

from mnistlm.imaging.config import describe_polarity, describe_resizing
from mnistlm.interop.c_export.arithmetic import Arithmetic
from mnistlm.interop.c_export.memory_planner import ELEMENT_BYTES
from mnistlm.interop.c_export.preprocessing import (
    MAX_CROP_SIDE,
    compute_verification_vector,
    needs_cleaning,
)
from mnistlm.interop.c_export.syntax import (
    INDENT,
    LINE_WIDTH,
    format_comment,
    format_number,
    format_string,
)
from mnistlm.models import Model
from mnistlm.utils.atomic_write import C_SIGNATURE
from mnistlm.utils.formatting import format_count, format_shape

SCORE_BYTES = 4
WORKSPACE_MEMBERS = {"uint8_t": "bytes", "int16_t": "halves", "int32_t": "words", "float": "floats"}


@dataclass(frozen=True)
class PublicInterface:
    """The names and signatures that the header declares and the source defines."""

    prefix: str
    score_type: str

    @property
    def macro_prefix(self) -> str:
        return self.prefix.upper()

    @property
    def preprocess_signature(self) -> str:
        return (
            f"int {self.prefix}_preprocess(const uint8_t *crop, int32_t width, int32_t height,\n"
            f"{INDENT}int32_t stride, uint8_t *pixels)"
        )

    def format_signatures(self, has_workspace: bool) -> tuple[str, str]:
        """Return those of the functions that score and that classify an image."""
        suffix = "_in" if has_workspace else ""
        workspace = f", {self.prefix}_workspace *workspace" if has_workspace else ""
        scores = f"{self.score_type} *scores"
        return (
            f"void {self.prefix}_scores{suffix}(const uint8_t *pixels, {scores}{workspace})",
            f"int {self.prefix}_classify{suffix}(const uint8_t *pixels{workspace})",
        )


def describe_input(model: Model) -> dict[str, str]:
    """State how to compute the `pixels` argument from an image."""
    config = model.preparation
    layout = f"{format_shape(config.shape)} bytes, row by row from the top"
    if config.channels > 1:
        layout += ", each pixel as red, green, blue"
    return {
        "input_shape": layout,
        "input_polarity": describe_polarity(config),
        "input_resizing": describe_resizing(config),
    }


def generate_header(
    model: Model,
    interface: PublicInterface,
    arithmetic: Arithmetic,
    constant_bytes: int,
    workspace_bytes: int,
) -> str:
    """Return the text of the header."""
    macro, class_count = interface.macro_prefix, len(model.classes)
    input_description = describe_input(model)
    overview = format_comment(
        f"Classifies an image into {format_count(class_count, 'class')}, in C99 with no library "
        f"and no heap. {arithmetic.summary}",
        f"Constants: {constant_bytes:,} bytes. RAM: {workspace_bytes:,} bytes of workspace. The "
        f"stack holds only a few variables, and the {SCORE_BYTES * class_count:,} bytes of scores "
        f"in {interface.prefix}_classify.",
        f"Input: {input_description['input_shape']}. Its levels are "
        f"{input_description['input_polarity']}. To prepare an image, "
        f"{input_description['input_resizing']}.",
    )
    sections = [
        f"{C_SIGNATURE}\n{overview}",
        f"#ifndef MNISTLM_{macro}_H\n#define MNISTLM_{macro}_H",
        "#include <stdint.h>",
        *_generate_model_macros(model, macro, arithmetic),
        _generate_workspace_type(interface, workspace_bytes),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *_generate_declarations(model, interface, arithmetic),
        "#ifdef __cplusplus\n}\n#endif",
        _generate_test_macros(model, interface),
        "#endif",
    ]
    return "\n\n".join(sections) + "\n"


def _generate_model_macros(model: Model, macro: str, arithmetic: Arithmetic) -> list[str]:
    config = model.preparation
    values = {
        "ROWS": config.size[0],
        "COLUMNS": config.size[1],
        "CHANNELS": config.channels,
        "CLASSES": len(model.classes),
        "SCORE_SCALE": arithmetic.score_scale,
    }
    names = [f"{format_string(name)}," for name in model.classes]
    return [
        "\n".join(f"#define {macro}_{key} {format_number(value)}" for key, value in values.items()),
        f"/* In UTF-8. For example: static const char *const names[] = {macro}_CLASS_NAMES; */\n"
        + _format_initializer_macro(f"{macro}_CLASS_NAMES", names),
    ]


def _generate_workspace_type(interface: PublicInterface, workspace_bytes: int) -> str:
    is_float = interface.score_type == "float"
    members = [
        f"{INDENT}{c_type} {member}[{workspace_bytes // ELEMENT_BYTES[c_type]}];"
        for c_type, member in WORKSPACE_MEMBERS.items()
        if (c_type == "float") == is_float
    ]
    return "\n".join(["typedef union {", *members, f"}} {interface.prefix}_workspace;"])


def _generate_declarations(
    model: Model, interface: PublicInterface, arithmetic: Arithmetic
) -> list[str]:
    macro = interface.macro_prefix
    scores, classify = interface.format_signatures(has_workspace=False)
    scores_in, classify_in = interface.format_signatures(has_workspace=True)
    preprocess_notes = (
        f"Inverts and resizes a raw crop into `pixels`, as training did. The crop has "
        f"{macro}_CHANNELS bytes for each pixel, from 0 for black to 255 for white, and `stride` "
        f"bytes from one row to the next. Returns 0, or -1 if a side is not in 1..{MAX_CROP_SIDE}."
    )
    if needs_cleaning(model.preparation):
        preprocess_notes += (
            " It does not find the subject: this model needs a crop that is already centered and "
            "scaled as described above, on a plain background."
        )
    declarations = {
        f"{interface.preprocess_signature};": preprocess_notes,
        f"{classify};": "Returns the index of the highest score; of equal scores, the first.",
        f"{scores};": f"Writes {macro}_CLASSES scores, which are {arithmetic.score_description}.",
        f"{classify_in};\n{scores_in};": (
            "The two functions above share one static workspace, so one call must end before the "
            "next begins. These use the caller's, which needs no initialization and is free "
            f"between calls. Compile with {macro}_NO_STATIC_WORKSPACE defined to omit the others."
        ),
    }
    return [f"{format_comment(notes)}\n{code}" for code, notes in declarations.items()]


def _generate_test_macros(model: Model, interface: PublicInterface) -> str:
    macro = interface.macro_prefix
    vector = compute_verification_vector(model)
    height, width = vector.crop.shape[:2]
    tolerance = " to about four digits" if interface.score_type == "float" else " exactly"
    notes = f"A test vector: after preprocessing, this crop gives these scores{tolerance}."
    return "\n".join(
        [
            format_comment(notes),
            f"#define {macro}_TEST_WIDTH {width}",
            f"#define {macro}_TEST_HEIGHT {height}",
            _format_initializer_macro(f"{macro}_TEST_CROP", _wrap_numbers(vector.crop)),
            _format_initializer_macro(f"{macro}_TEST_SCORES", _wrap_numbers(vector.scores)),
        ]
    )


def _wrap_numbers(values: np.ndarray) -> list[str]:
    text = " ".join(f"{format_number(value)}," for value in values.flat)
    return textwrap.wrap(text, LINE_WIDTH - len(f"{INDENT} \\"), break_on_hyphens=False)


def _format_initializer_macro(name: str, lines: list[str]) -> str:
    return " \\\n".join([f"#define {name} {{", *(INDENT + line for line in lines), "}"])
