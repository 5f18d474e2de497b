"""Arguments and options that several commands share, and their parsers."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mnistlm.errors import InputError

Command = Callable[..., None]

DATA_HELP = "A directory, archive, table or array file; 'mnist' for the bundled dataset."
ModelArgument = Annotated[
    Path, Argument(metavar="MODEL", help="A run directory, or its model file.")
]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON value.")]
DataOption = Annotated[Path | None, Option("--data", help=DATA_HELP, show_default="MNIST")]
RunDataOption = Annotated[Path | None, Option("--data", help=DATA_HELP, show_default="the run's")]
ThreadsOption = Annotated[
    int | None, Option(min=1, help="Number of worker threads.", show_default="all cores")
]
EpochsOption = Annotated[int | None, Option(help="Number of passes over the training data.")]
OverwriteFlag = Annotated[bool, Option("--overwrite", help="Replace the run or model in --out.")]
SettingsOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Set any spec key, as in train.rate=0.01."),
]
OutputDirectoryOption = Annotated[Path, Option("--out", help="The directory for the new model.")]

# The keys are those of `mnistlm.datasets.DataKeywords`.
SOURCE_OPTIONS = {
    "images": Annotated[
        Path | None, Option(metavar="DIR", help="Use only the images in this directory.")
    ],
    "labels": Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Take the labels from this file, and use only the images that it lists.",
        ),
    ],
}
INPUT_OPTIONS = {
    "prepare": Annotated[
        str | None,
        Option(
            metavar="auto|none|fit|clean",
            help="Leave images as they are, resize them, or extract and centre the foreground.",
        ),
    ],
    "pixel_range": Annotated[
        str | None, Option(metavar="LOW:HIGH", help="The stored values of black and of white.")
    ],
    "transpose": Annotated[
        bool | None, Option("--transpose/--no-transpose", help="Swap rows and columns.")
    ],
    "relabel": Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a class; may be repeated.")
    ],
    "label_pattern": Annotated[
        str | None,
        Option(metavar="REGEX", help="Its first group matches the label in an image's path."),
    ],
    "label_column": Annotated[
        str | None, Option(help="The labels' column or array: a name, 'first', 'last' or 'none'.")
    ],
}


def add_dataset_options(command: Command) -> Command:
    """Decorate a command that loads a dataset. It receives the options as `**data_options`."""
    return _add_options(command, SOURCE_OPTIONS | INPUT_OPTIONS)


def add_input_options(command: Command) -> Command:
    """Like `add_dataset_options`, without --images and --labels, for unlabelled inputs."""
    return _add_options(command, INPUT_OPTIONS)


def _add_options(command: Command, annotations: Mapping[str, Any]) -> Command:
    """Replace the `**` parameter in the signature that Typer reads by the annotated options."""

    @functools.wraps(command)
    def run_with_parsed_options(**arguments: Any) -> None:
        if arguments["pixel_range"]:
            arguments["pixel_range"] = arguments["pixel_range"].split(":")
        arguments["relabel"] = dict(map(_parse_relabel, arguments["relabel"] or [])) or None
        command(**arguments)

    parameters = list(inspect.signature(command).parameters.values())[:-1]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    run_with_parsed_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_with_parsed_options.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    return run_with_parsed_options


def _parse_relabel(text: str) -> tuple[str, str]:
    """Split OLD=NEW at the first equals sign after the first character: '=' may be a class."""
    old_name_tail, _, new_name = text[1:].partition("=")
    if not new_name:
        raise InputError(f"--relabel must be OLD=NEW, such as 10=0, got '{text}'")
    return text[0] + old_name_tail, new_name


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the KEY=VALUE strings of --set into a dict of dotted spec keys."""
    from mnistlm.spec.loader import parse_setting

    return dict(map(parse_setting, assignments or []))


def list_data_paths(data: Path | None, data_options: Mapping[str, Any]) -> list[Path]:
    """Return the paths given as --data, --images and --labels, which no output may replace."""
    paths = [data, *(data_options[name] for name in SOURCE_OPTIONS)]
    return [path for path in paths if path]
