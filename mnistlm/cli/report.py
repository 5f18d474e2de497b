"""`mnistlm report`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mnistlm.cli import options


@options.add_dataset_options
def run_command(
    model_paths: Annotated[
        list[Path],
        Argument(metavar="MODEL...", help="The model, then any runs whose curves to add."),
    ],
    output_path: Annotated[Path, Option("--out", metavar="FILE.html", help="The page to write.")],
    data: options.RunDataOption = None,
    sample_indices: Annotated[
        list[int] | None,
        Option(
            "--pattern",
            min=0,
            help="Draw the feature maps of the evaluated sample at this index; may be repeated.",
        ),
    ] = None,
    threads: options.ThreadsOption = None,
    **data_options: Any,
) -> None:
    """Write one self-contained HTML page about a run.

    \b
    mnistlm report runs/default --out report.html
    mnistlm report runs/lm runs/adam --pattern 115 --out both.html
    """
    from mnistlm.visualization.console import print_result
    from mnistlm.visualization.report import report

    report(
        *model_paths,
        out=output_path,
        data=data,
        patterns=sample_indices or (),
        threads=threads,
        **data_options,
    )
    print_result(f"Wrote {output_path}.")
