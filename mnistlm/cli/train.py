"""`mnistlm train`."""

import inspect
import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mnistlm.cli import options, output

# Read from the directory, because importing the spec package would slow down `--help`.
PRESET_NAMES = sorted(path.stem for path in Path(__file__).parents[1].glob("spec/presets/*.toml"))


@options.add_dataset_options
def run_command(
    spec: Annotated[
        str | None,
        Argument(help="A preset's name or a spec file.", show_default="default"),
    ] = None,
    data: options.DataOption = None,
    output_directory: Annotated[
        Path | None, Option("--out", help="The run directory.", show_default="runs/SPEC")
    ] = None,
    epochs: options.EpochsOption = None,
    batch_size: Annotated[int | None, Option(help="Number of samples in each update.")] = None,
    seed: Annotated[
        int | None, Option(help="Seed of the initial weights, shuffling and augmentation.")
    ] = None,
    validation: Annotated[
        float | None,
        Option(metavar="N", help="Hold out N training samples, or a fraction such as 0.1."),
    ] = None,
    lr: Annotated[float | None, Option("--lr", help="The peak learning rate (train.rate).")] = None,
    optimizer: Annotated[
        str | None, Option(metavar="NAME", help="diagonal-lm, kronecker-lm, sgd or adam.")
    ] = None,
    distort: Annotated[
        bool | None,
        Option(
            "--distort/--no-distort",
            help="Turn the spec's augmentation on or off.",
            show_default="on if it suits the data",
        ),
    ] = None,
    settings: options.SettingsOption = None,
    start_from: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="Fine-tune this model.")
    ] = None,
    keep_every: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Save the model every N epochs, from 0, in snapshots/."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue from the checkpoint in --out.")
    ] = False,
    overwrite: options.OverwriteFlag = False,
    threads: options.ThreadsOption = None,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Train a preset or a spec file.

    \b
    mnistlm train
    mnistlm train lenet5 --no-distort --out runs/plain
    mnistlm train net.toml --data images/ --lr 0.002 --validation 0.1
    mnistlm train --resume --out runs/plain
    """
    from mnistlm import api
    from mnistlm.training.run_directory import RunDirectory, find_default_directory
    from mnistlm.visualization.console import print_message
    from mnistlm.visualization.training import display_training_progress, print_training_result

    if output_directory is None:
        output_directory = find_default_directory(_get_run_name(spec, start_from), latest=resume)
    try:
        with display_training_progress() as on_event:
            recogniser = api.train(
                spec,
                data=data,
                out=output_directory,
                epochs=epochs,
                batch_size=batch_size,
                seed=seed,
                lr=lr,
                optimizer=optimizer,
                validation=validation,
                distort=distort,
                settings=options.parse_settings(settings),
                threads=threads,
                resume=resume,
                overwrite=overwrite,
                start_from=start_from,
                keep_every=keep_every,
                on_event=on_event,
                **data_options,
            )
    except KeyboardInterrupt:
        if not RunDirectory(output_directory).can_resume():
            raise
        resume_command = output.format_command("train", "--resume", "--out", output_directory)
        print_message(f"Interrupted, and saved. To continue: {resume_command}")
        raise Exit(output.EXIT_INTERRUPTED) from None
    assert recogniser.outcome is not None
    if as_json:
        output.print_model_json(output_directory, recogniser.outcome.summary())
    else:
        print_training_result(recogniser.outcome, output_directory)
    output.suggest_evaluation(output_directory)


# "\b" keeps the parser from wrapping the list again, which would split names at their hyphens.
PRESET_LIST = textwrap.fill(f"Presets: {', '.join(PRESET_NAMES)}", break_on_hyphens=False)
run_command.__doc__ = f"{inspect.getdoc(run_command)}\n\n\b\n{PRESET_LIST}"


def _get_run_name(spec: str | None, start_from: Path | None) -> str:
    """Return the name of the default run directory under runs/."""
    if spec:
        return Path(spec).stem
    return "tuned" if start_from else "default"
