"""`mnistlm evaluate`."""

from typing import Annotated, Any

from typer import Option

from mnistlm.cli import options, output


@options.add_dataset_options
def run_command(
    model_path: options.ModelArgument,
    data: options.RunDataOption = None,
    split: Annotated[
        str | None,
        Option(help="'test', 'validation', 'train' or 'all'.", show_default="one not trained on"),
    ] = None,
    list_all_mistakes: Annotated[
        bool, Option("--mistakes", help="List every misclassified sample.")
    ] = False,
    threads: options.ThreadsOption = None,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Count a model's errors on a labelled dataset.

    \b
    mnistlm evaluate runs/default
    mnistlm evaluate runs/default --data digits.csv --json
    """
    from mnistlm import api
    from mnistlm.visualization.evaluation import print_evaluation

    evaluation = api.load(model_path, threads=threads).evaluate(data, split=split, **data_options)
    if as_json:
        output.print_json(evaluation)
    else:
        print_evaluation(evaluation, list_all_mistakes)
