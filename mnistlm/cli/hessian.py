"""`mnistlm hessian`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mnistlm.cli import options, output


@options.add_dataset_options
def run_command(
    model_path: options.ModelArgument,
    data: options.RunDataOption = None,
    sample_count: Annotated[
        int | None,
        Option(
            "--patterns",
            min=1,
            help="Number of training samples, drawn without replacement.",
            show_default="500",
        ),
    ] = None,
    method: Annotated[
        str,
        Option(
            help="'lecun' (the approximation used in training), 'gauss-newton' (exact), or "
            "'hessian' (the exact Gauss-Newton diagonal, and the true Hessian's eigenvalues)."
        ),
    ] = "lecun",
    eigenvalues: Annotated[
        int,
        Option(metavar="K", min=0, help="Find the K largest; of the Hessian, the K smallest too."),
    ] = 0,
    layer: Annotated[str | None, Option(help="Restrict the eigenvalues to this layer.")] = None,
    density: Annotated[
        bool | None,
        Option(help="Plot the spectral density.", show_default="with --method hessian"),
    ] = None,
    plot_path: Annotated[
        Path | None, Option("--plot", metavar="FILE.png", help="Save the spectral density's plot.")
    ] = None,
    output_path: Annotated[
        Path | None,
        Option("--out", metavar="FILE.npz", help="Save the diagonal and the eigenvectors."),
    ] = None,
    seed: Annotated[int, Option(min=0, help="Seed of the sampling and the augmentation.")] = 0,
    no_distort: Annotated[bool, Option("--no-distort", help="Do not augment the samples.")] = False,
    threads: options.ThreadsOption = None,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Measure a model's curvature, layer by layer.

    \b
    mnistlm hessian runs/default
    mnistlm hessian runs/default --method gauss-newton --eigenvalues 10 --out h.npz
    mnistlm hessian runs/default --method hessian --eigenvalues 5 --plot spectrum.png
    """
    from mnistlm import api
    from mnistlm.utils.atomic_write import CURVATURE_FORMAT, check_writable
    from mnistlm.visualization.curvature import draw_spectral_density, print_curvature_analysis

    data_paths = options.list_data_paths(data, data_options)
    if output_path:
        check_writable(output_path, CURVATURE_FORMAT, data_paths)
    output.check_png_writable(plot_path, data_paths)
    analysis = api.load(model_path, threads=threads).hessian(
        data,
        patterns=sample_count,
        seed=seed,
        distort=not no_distort,
        method=method,
        eigenvalues=eigenvalues,
        layer=layer,
        density=True if plot_path else density,
        **data_options,
    )
    if output_path:
        analysis.save(output_path)
    if plot_path and analysis.spectrum:
        output.write_png(plot_path, draw_spectral_density(analysis.spectrum))
    if as_json:
        output.print_json(analysis.to_json())
    else:
        print_curvature_analysis(analysis)
    output.print_written_files([output_path, plot_path])
