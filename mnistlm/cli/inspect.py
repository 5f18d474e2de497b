"""`mnistlm inspect`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mnistlm.cli import options, output
from mnistlm.errors import InputError


@options.add_dataset_options
def run_command(
    data: Annotated[Path | None, Argument(metavar="DATA", help=options.DATA_HELP)] = None,
    spec: Annotated[
        str | None,
        Option(help="The preset or spec file to preprocess it for.", show_default="default"),
    ] = None,
    samples_path: Annotated[
        Path | None,
        Option("--samples", metavar="FILE.png", help="Draw preprocessed samples of each class."),
    ] = None,
    settings: options.SettingsOption = None,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Show a dataset's contents, and how training would preprocess it.

    \b
    mnistlm inspect images/
    mnistlm inspect digits.csv --transpose --samples sheet.png
    mnistlm inspect --images scans/ --labels labels.csv
    """
    from mnistlm import api
    from mnistlm.visualization.console import print_message
    from mnistlm.visualization.dataset import dataset_to_json, print_dataset_summary

    data_paths = options.list_data_paths(data, data_options)
    if not data_paths:
        raise InputError("inspect needs a dataset: give DATA, --images or --labels")
    output.check_png_writable(samples_path, data_paths)
    dataset = api.inspect(data, spec, settings=options.parse_settings(settings), **data_options)
    if as_json:
        output.print_json(dataset_to_json(dataset) | {"distort": dataset.distort})
    else:
        print_dataset_summary(dataset)
    if samples_path:
        from mnistlm.visualization.image_grids import draw_class_grid

        output.write_png(samples_path, draw_class_grid(dataset.train, dataset.classes))
        row_content = "line" if dataset.train.labels.ndim > 1 else "class"
        print_message(f"Drew {samples_path}: a row for each {row_content}, after preprocessing.")
