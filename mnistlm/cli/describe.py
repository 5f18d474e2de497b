"""`mnistlm describe`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mnistlm.cli import options, output

if TYPE_CHECKING:
    from mnistlm.spec import Net


@options.add_dataset_options
def run_command(
    target: Annotated[
        str, Argument(metavar="SPEC_OR_MODEL", help="A preset's name, a spec file or a model.")
    ] = "default",
    as_toml: Annotated[bool, Option("--toml", help="Print the spec, to copy and edit.")] = False,
    show_plan: Annotated[
        bool, Option("--plan", help="Print a training step's schedules and kernel calls.")
    ] = False,
    samples_path: Annotated[
        Path | None,
        Option("--samples", metavar="FILE.png", help="Draw a grid of augmented samples."),
    ] = None,
    settings: options.SettingsOption = None,
    data: options.DataOption = None,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Show a network's shapes, parameters, connections and connection tables.

    \b
    mnistlm describe lenet5
    mnistlm describe lenet5 --toml > mine.toml
    mnistlm describe fast --plan
    mnistlm describe mine.toml --samples sheet.png --set distort.rotation=25
    """
    from mnistlm.training.description import describe
    from mnistlm.visualization.console import print_message, print_result
    from mnistlm.visualization.network import print_network_summaries, print_training_plan

    output.check_png_writable(samples_path, options.list_data_paths(data, data_options))
    overrides = options.parse_settings(settings)
    description = describe(target, data=data, settings=overrides, **data_options)
    if samples_path:
        _write_augmentation_grid(description.networks[0], samples_path, data, data_options)
        print_message(f"Drew {samples_path}: each row is a sample, and then augmentations of it.")
    if as_toml:
        print_result(description.to_toml().rstrip().expandtabs())
    elif show_plan:
        print_training_plan(description.networks[0])
    elif as_json:
        output.print_json(description.to_json())
    else:
        print_network_summaries(description.summaries)


def _write_augmentation_grid(
    net: "Net", path: Path, data: Path | None, data_options: dict[str, Any]
) -> None:
    from mnistlm.datasets import DataOptions
    from mnistlm.training.model_data import load_preview_samples
    from mnistlm.visualization import image_grids

    samples, config = load_preview_samples(net, data, DataOptions.from_keywords(data_options))
    has_light_foreground = image_grids.has_light_foreground(config)
    grid = image_grids.draw_augmentation_grid(
        net, samples.images, samples.labels, has_light_foreground
    )
    output.write_png(path, image_grids.enlarge_grid(grid, net.input_size[0]))
