"""`mnistlm predict`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mnistlm.cli import options, output
from mnistlm.errors import InputError


@options.add_input_options
def run_command(
    model_path: options.ModelArgument,
    input_paths: Annotated[
        list[Path],
        Argument(metavar="INPUT...", readable=False, help="Images, directories or tables."),
    ],
    show_images: Annotated[
        bool, Option("--show", help="Draw each preprocessed image in the terminal.")
    ] = False,
    top: Annotated[int, Option(min=1, help="Number of highest scores to show.")] = 3,
    min_score: Annotated[
        float | None,
        Option(min=0, max=1, help="Mark predictions that score below this as doubtful."),
    ] = None,
    csv_path: Annotated[
        Path | None, Option("--csv", metavar="FILE", help="Write the results as CSV.")
    ] = None,
    kaggle_path: Annotated[
        Path | None, Option("--kaggle", metavar="FILE", help="Write ImageId,Label CSV.")
    ] = None,
    stages_path: Annotated[
        Path | None,
        Option("--stages", metavar="FILE.png", help="Draw each stage of cleaning the images."),
    ] = None,
    threads: options.ThreadsOption = None,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Classify images of one character each, or the rows of a table.

    \b
    mnistlm predict runs/default photo.jpg --show
    mnistlm predict runs/default scans/ --min-score 0.8 --csv results.csv
    mnistlm predict runs/default test.csv --kaggle submission.csv
    """
    from mnistlm import api
    from mnistlm.utils.atomic_write import PREDICTIONS_FORMAT, check_writable, write_atomically
    from mnistlm.visualization.console import print_message
    from mnistlm.visualization.predictions import PredictionTable

    if kaggle_path and min_score is not None:
        raise InputError("--kaggle needs a label for every image, so it takes no --min-score")
    for path in filter(None, (csv_path, kaggle_path)):
        check_writable(path, PREDICTIONS_FORMAT, input_paths)
    output.check_png_writable(stages_path, input_paths)

    recogniser = api.load(model_path, threads=threads)
    inputs = recogniser.inputs(input_paths, **data_options)
    prediction = recogniser.classify(inputs)
    if min_score is not None:
        prediction = prediction.with_min_score(min_score)
    table = PredictionTable(inputs, prediction)

    if csv_path:
        write_atomically(csv_path, table.to_csv())
    if kaggle_path:
        write_atomically(kaggle_path, table.to_kaggle_csv())
    if stages_path:
        from mnistlm.visualization.image_grids import draw_preprocessing_stages

        stages = draw_preprocessing_stages(inputs.image_files, recogniser.model.preparation)
        output.write_png(stages_path, stages)
    if as_json:
        output.print_json(table.to_json())
    elif show_images or not (csv_path or kaggle_path):
        table.print_rows(top, show_images)
    if min_score is not None:
        doubtful_count = int(prediction.doubtful.sum())
        print_message(
            f"Doubtful, with a score under {min_score:g}: {doubtful_count:,} of "
            f"{len(prediction):,}."
        )
    output.print_written_files([csv_path, kaggle_path, stages_path])
    output.exit_on_input_errors([message for _, message in inputs.problems])
