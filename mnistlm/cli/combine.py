"""`mnistlm combine`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from mnistlm.cli import options, output


def run_command(
    model_paths: Annotated[
        list[Path], Argument(metavar="MODEL...", help="Models with the same classes.")
    ],
    output_directory: options.OutputDirectoryOption,
    overwrite: options.OverwriteFlag = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Combine models into an ensemble, which averages their scores.

    \b
    mnistlm combine runs/a runs/b runs/c --out runs/ensemble
    """
    from mnistlm import api
    from mnistlm.training.run_directory import open_model_output

    with open_model_output(output_directory, overwrite, model_paths) as save_model:
        ensemble = api.load(*model_paths)
        save_model(ensemble.model, ensemble.metadata)
    output.print_saved_model(ensemble.model, output_directory, as_json)
