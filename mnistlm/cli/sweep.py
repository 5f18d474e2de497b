"""`mnistlm sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from mnistlm.cli import options, output

if TYPE_CHECKING:
    from mnistlm.sweeps.results import RunResult


@options.add_dataset_options
def run_command(
    spec: Annotated[str, Argument(help="A preset's name or a spec file.")] = "default",
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,C", help="Values of a spec key; with --random, also KEY=LOW:HIGH."),
    ] = None,
    random: Annotated[
        int | None, Option(metavar="N", min=1, help="Try N random settings, not the whole grid.")
    ] = None,
    seeds: Annotated[int, Option(metavar="N", min=1, max=10_000, help="Run seeds 0 to N − 1.")] = 1,
    settings: options.SettingsOption = None,
    epochs: options.EpochsOption = None,
    validation: Annotated[
        float | None,
        Option(
            metavar="N", help="Number, or fraction, of validation samples.", show_default="a sixth"
        ),
    ] = None,
    committee: Annotated[
        bool,
        Option(
            "--committee",
            help="Ensemble the best setting's seeds, or all runs with --validation 0.",
        ),
    ] = False,
    output_directory: Annotated[
        Path | None, Option("--out", help="The sweep's directory.", show_default="runs/SPEC-sweep")
    ] = None,
    data: options.DataOption = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, help="Number of concurrent local runs.", show_default="all cores")
    ] = None,
    threads: Annotated[int | None, Option(min=1, help="Number of threads for each run.")] = None,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Try many settings and seeds, and rank them by validation error.

    Repeating the command resumes an interrupted sweep.

    \b
    mnistlm sweep fast --vary train.rate=0.002,0.004 --seeds 3
    mnistlm sweep fast --random 20 --vary hessian.damping=0.001:0.1
    mnistlm sweep --seeds 3 --validation 0 --committee
    """
    from mnistlm import api
    from mnistlm.spec.arguments import build_settings
    from mnistlm.sweeps.search_space import parse_vary_option
    from mnistlm.visualization.console import print_message
    from mnistlm.visualization.sweeps import format_run_progress, print_ranking

    def print_run(run: "RunResult", completed_count: int, total_count: int) -> None:
        style = "red" if run.error else None
        print_message(format_run_progress(run, completed_count, total_count), style)

    overrides = options.parse_settings(settings)
    result = api.sweep(
        spec,
        dict(map(parse_vary_option, vary or [])),
        out=output_directory or Path("runs", f"{Path(spec).stem}-sweep"),
        data=data,
        settings=build_settings(overrides, epochs=epochs, validation=validation),
        seeds=seeds,
        random=random,
        committee=committee,
        scheduler=scheduler,
        jobs=jobs,
        threads=threads,
        on_run=print_run,
        **data_options,
    )
    if as_json:
        output.print_json(result)
    else:
        print_ranking(result.ranking)
    runs = [run for candidate in result.ranking for run in candidate.runs]
    distinct_errors = dict.fromkeys(run.error for run in runs if run.error)
    for error in distinct_errors:
        print_message(f"Failed: {error}", "red")
    output.print_written_files([result.csv])
    if result.model:
        output.suggest_evaluation(result.model)
    if distinct_errors or not result.model:
        raise Exit(output.EXIT_FAILURE)
