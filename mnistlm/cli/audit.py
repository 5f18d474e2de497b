"""`mnistlm audit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mnistlm.cli import options, output

DEFAULT_SHEET_PATH = Path("audit.png")
JSON_KEYS = ("patterns", "folds", "classes", "suspects")


@options.add_dataset_options
def run_command(
    spec: Annotated[str, Argument(help="The preset or spec file to cross-validate.")] = "fast",
    data: options.DataOption = None,
    top: Annotated[int, Option(min=1, help="Number of suspect labels to list and draw.")] = 30,
    sheet_path: Annotated[
        Path | None,
        Option(
            "--sheet",
            metavar="FILE.png",
            help="The file to draw their images to.",
            show_default=str(DEFAULT_SHEET_PATH),
        ),
    ] = None,
    csv_path: Annotated[
        Path | None, Option("--csv", metavar="FILE", help="Write all suspect labels as CSV.")
    ] = None,
    folds: Annotated[int, Option(min=2, help="Number of cross-validation folds.")] = 5,
    seed: Annotated[int | None, Option(help="Seed of the folds and of training.")] = None,
    settings: options.SettingsOption = None,
    threads: options.ThreadsOption = None,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """List the labels in a dataset that are likely to be wrong.

    \b
    mnistlm audit --data images/
    mnistlm audit default --data digits.csv --csv suspects.csv --sheet suspects.png
    """
    from mnistlm import api
    from mnistlm.utils.atomic_write import check_writable, write_atomically
    from mnistlm.visualization.audit import (
        SUSPECTS_CSV,
        draw_audit_grid,
        format_audit_csv,
        print_audit,
    )
    from mnistlm.visualization.console import print_message

    data_paths = options.list_data_paths(data, data_options)
    sheet_path = sheet_path or _get_default_sheet_path(data_paths)
    output.check_png_writable(sheet_path, data_paths)
    if csv_path:
        check_writable(csv_path, SUSPECTS_CSV, data_paths)
    audit = api.audit(
        data,
        spec,
        folds=folds,
        seed=seed,
        settings=options.parse_settings(settings),
        threads=threads,
        **data_options,
    )
    if csv_path:
        write_atomically(csv_path, format_audit_csv(audit))
    if sheet_path:
        output.write_png(sheet_path, draw_audit_grid(audit, top))
    if as_json:
        output.print_json({key: getattr(audit, key) for key in JSON_KEYS})
    else:
        print_audit(audit, top)
    output.print_written_files([csv_path, sheet_path])
    if not sheet_path:
        print_message("To see their images, give --sheet FILE.png, outside the dataset.")


def _get_default_sheet_path(data_paths: list[Path]) -> Path | None:
    """Return DEFAULT_SHEET_PATH, or None if it lies in the dataset and would become a sample."""
    sheet_path = DEFAULT_SHEET_PATH.resolve()
    if any(sheet_path.is_relative_to(path.expanduser().resolve()) for path in data_paths):
        return None
    return DEFAULT_SHEET_PATH
