"""Output that several commands share: JSON, files, follow-up commands and exit statuses."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

if TYPE_CHECKING:
    from PIL.Image import Image

    from mnistlm.models import AnyModel

EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON, with each dataclass as an object."""
    from mnistlm.visualization.console import clear_status_line

    clear_status_line()
    print(json.dumps(value, default=get_field_values))


def get_field_values(instance: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name, without the deep copy that `asdict` makes."""
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def print_error(error: object) -> None:
    """Print an error message to stderr."""
    from mnistlm.visualization.console import print_message

    print_message(f"Error: {error}", "red")


def exit_on_input_errors(messages: Sequence[str]) -> None:
    """Print the errors of unreadable inputs, and exit with status 2 if there are any."""
    for message in messages:
        print_error(message)
    if messages:
        raise Exit(EXIT_INVALID_INPUT)


def format_command(*arguments: object) -> str:
    """Return a `mnistlm` command line, quoted for the platform's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["mnistlm", *map(str, arguments)])


def suggest_evaluation(model_path: object) -> None:
    """Print the command that evaluates a new model."""
    from mnistlm.visualization.console import print_message

    print_message(f"Next: {format_command('evaluate', model_path)}")


def print_written_files(paths: Iterable[object]) -> None:
    """Print a line for each of `paths` that is not None."""
    from mnistlm.visualization.console import print_message

    for path in filter(None, paths):
        print_message(f"Wrote {path}.")


def check_png_writable(path: Path | None, inputs: Iterable[object]) -> None:
    """Raise InputError if `path` is given and `write_png` must not write to it."""
    from mnistlm.utils.atomic_write import PNG_FORMAT, check_writable

    if path:
        check_writable(path, PNG_FORMAT, inputs)


def write_png(path: Path, image: "Image") -> None:
    """Write `image` atomically, with the signature by which mnistlm recognizes its own PNGs."""
    from mnistlm.utils.atomic_write import write_atomically
    from mnistlm.visualization.image_grids import encode_png

    write_atomically(path, encode_png(image))


def print_model_json(output_directory: Path, values: dict[str, Any]) -> None:
    """Print `values` as JSON, after the key `model` with the path of the new model file."""
    from mnistlm.models import MODEL_FILE

    print_json({"model": str(output_directory / MODEL_FILE), **values})


def print_saved_model(model: "AnyModel", output_directory: Path, as_json: bool) -> None:
    """Print the size of a model that `import` or `combine` saved."""
    from mnistlm.visualization.console import print_result

    member_count = len(model.members)
    parameter_count = sum(member.net.parameter_count for member in model.members)
    connection_count = sum(member.net.connection_count for member in model.members)
    if as_json:
        counts = {
            "members": member_count,
            "parameters": parameter_count,
            "connections": connection_count,
        }
        print_model_json(output_directory, counts)
        return
    model_kind = f"an ensemble of {member_count}" if member_count > 1 else "a network"
    print_result(
        f"Saved {model_kind} in {output_directory}: {parameter_count:,} parameters, "
        f"{connection_count:,} connections."
    )
    suggest_evaluation(output_directory)
