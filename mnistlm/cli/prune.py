"""`mnistlm prune`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mnistlm.cli import options, output

if TYPE_CHECKING:
    from mnistlm.compression.pruning import PruningRound


@options.add_dataset_options
def run_command(
    model_path: options.ModelArgument,
    sparsity: Annotated[float, Option(help="The fraction of nonzero weights to remove.")],
    output_directory: options.OutputDirectoryOption,
    criterion: Annotated[
        str,
        Option(
            metavar="obs|obd|magnitude|random",
            help="Optimal Brain Surgeon or Damage, or a baseline.",
        ),
    ] = "obs",
    structured: Annotated[
        bool, Option("--structured", help="Remove whole convolution kernels and whole units.")
    ] = False,
    rounds: Annotated[
        int | None,
        Option(
            min=1, max=100, help="Rounds of removal and retraining.", show_default="by sparsity"
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        Option(min=0, help="Epochs of retraining in each round.", show_default="by dataset size"),
    ] = None,
    validation: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Score on N samples that are held out of the training split.",
            show_default="a split that was not trained on",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, help="Seed of the sampling and of retraining.")] = 0,
    shrink: Annotated[bool, Option(help="Drop the channels and units that become unused.")] = True,
    data: options.RunDataOption = None,
    threads: options.ThreadsOption = None,
    overwrite: options.OverwriteFlag = False,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Remove the least salient weights, in rounds, with retraining.

    \b
    mnistlm prune runs/default --sparsity 0.9 --out runs/sparse
    mnistlm prune runs/default --sparsity 0.9 --epochs 0 --out runs/quick
    mnistlm prune runs/default --sparsity 0.7 --structured --out runs/small
    """
    from mnistlm import api
    from mnistlm.training.run_directory import open_model_output
    from mnistlm.visualization.console import print_message

    history: list[PruningRound] = []

    def record_round(result: "PruningRound") -> None:
        history.append(result)
        print_message(f"{result.sparsity:.1%} removed: {result.errors_after:,} errors")

    with open_model_output(output_directory, overwrite, [model_path]) as save_model:
        pruned = api.load(model_path, threads=threads).prune(
            sparsity,
            data,
            criterion=criterion,
            structured=structured,
            rounds=rounds,
            epochs=epochs,
            validation=validation,
            seed=seed,
            shrink=shrink,
            on_round=record_round,
            **data_options,
        )
        save_model(pruned.model, pruned.metadata)
    if as_json:
        output.print_model_json(output_directory, {"rounds": history})
    else:
        _print_rounds(history, is_retrained=epochs != 0)
        output.suggest_evaluation(output_directory)


def _print_rounds(history: list["PruningRound"], is_retrained: bool) -> None:
    from mnistlm.visualization.console import format_percent, print_result, print_table

    print_result(f"Errors in {history[0].patterns:,} evaluation samples", "bold")
    headers = ["removed", "nonzero", "connections", "computed"]
    headers += ["before retraining", "after"] if is_retrained else ["errors"]
    rows = [
        [
            format_percent(result.sparsity),
            result.nonzero_parameters,
            result.connections,
            result.computed_connections,
            result.errors_before,
            result.errors_after,
        ]
        for result in history
    ]
    print_table(headers, [row[: len(headers)] for row in rows], text_column_count=0)
