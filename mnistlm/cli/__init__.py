"""The `mnistlm` command, with one module for each subcommand.

Each module defines `run_command`, and imports the library inside it, so that `--help` is fast.
"""

import atexit
import gc
import io
import keyword
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from mnistlm import __version__
from mnistlm.cli.output import EXIT_FAILURE, EXIT_INVALID_INPUT, print_error
from mnistlm.errors import InputError, RunError

HELP = """Train LeCun-style convolutional networks, quickly and repeatably, on a CPU.

\b
mnistlm train                              the default network on MNIST
mnistlm evaluate runs/default              errors and the confusion matrix
mnistlm hessian runs/default               curvature by layer
mnistlm predict runs/default photo.jpg     classify your own image
mnistlm train lenet5                       a classic network
mnistlm inspect images/                    summarize your own dataset
mnistlm train --data images/               a directory for each class
"""
COMMAND_NAMES = (  # in the order that --help lists them
    "train",
    "evaluate",
    "predict",
    "read",
    "hessian",
    "audit",
    "describe",
    "inspect",
    "prune",
    "quantize",
    "export",
    "import",
    "combine",
    "sweep",
    "report",
)
GC_ALLOCATION_THRESHOLD = 100_000  # imports allocate many objects and little garbage


def create_app(command_names: Sequence[str] = COMMAND_NAMES) -> typer.Typer:
    """Return the Typer application with the subcommands `command_names`."""
    app = typer.Typer(
        help=HELP,
        callback=_parse_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in command_names:
        module_name = f"{name}_" if keyword.iskeyword(name) else name
        app.command(name)(import_module(f"mnistlm.cli.{module_name}").run_command)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mnistlm {__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Declare the options that precede a subcommand."""


def _configure_process() -> None:
    """Tune garbage collection and BLAS, and send the package's log records to the terminal."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)  # skips the collection at interpreter exit
    # No matrix product here is large enough for BLAS threads, and idle ones spin on the cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    from mnistlm.visualization.console import ConsoleLogHandler

    logger = logging.getLogger("mnistlm")
    logger.handlers = [ConsoleLogHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def main() -> None:
    """Run the subcommand in `sys.argv`. Expected errors give a message and an exit status."""
    _configure_process()
    # Typer parses every registered signature on each start, so register only the one in use.
    requested_names = [name for name in sys.argv[1:2] if name in COMMAND_NAMES]
    app = create_app(requested_names or COMMAND_NAMES)
    try:
        app()
    except InputError as error:
        print_error(error)
        sys.exit(EXIT_INVALID_INPUT)
    except (RunError, OSError) as error:
        print_error(error)
        sys.exit(EXIT_FAILURE)
    except MemoryError as error:
        print_error(f"out of memory. {error}")
        sys.exit(EXIT_FAILURE)
