"""`mnistlm import`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mnistlm.cli import options, output
from mnistlm.errors import InputError


@options.add_dataset_options
def run_command(
    source_path: Annotated[
        Path,
        Argument(
            metavar="FILE", help="An ONNX file, PyTorch weights, an .nnt file, or an edited model."
        ),
    ],
    output_directory: Annotated[
        Path | None,
        Option("--out", help="The directory for the new model.", show_default="runs/FILE"),
    ] = None,
    spec: Annotated[
        str | None, Option(help="The layers for PyTorch weights, as a spec file or a preset.")
    ] = None,
    data: Annotated[
        Path | None,
        Option(help="Its training dataset, which gives the classes and checks the import."),
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B,C", help="The names of its outputs, in order.")
    ] = None,
    mean: Annotated[
        str | None, Option(metavar="M|R,G,B", help="The mean of transforms.Normalize.")
    ] = None,
    std: Annotated[
        str | None, Option(metavar="S|R,G,B", help="The std of transforms.Normalize.")
    ] = None,
    input_range: Annotated[
        str | None,
        Option(metavar="LOW,HIGH", help="Its inputs for black and white, such as 0,255 or -1,1."),
    ] = None,
    module_mappings: Annotated[
        list[str] | None,
        Option("--map", metavar="LAYER=MODULE[+NORM]", help="The module with a layer's weights."),
    ] = None,
    epsilon: Annotated[
        float | None,
        Option(min=0, help="The epsilon of batch normalisation.", show_default="1e-5"),
    ] = None,
    edited: Annotated[
        bool, Option("--edited", help="Accept a model file that you changed on purpose.")
    ] = False,
    overwrite: options.OverwriteFlag = False,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Make a model from an ONNX file, PyTorch weights, an .nnt file, or an edited model file.

    \b
    mnistlm import net.onnx --data shapes/ --out runs/imported
    mnistlm import weights.safetensors --spec net.toml --mean 0.1307 --std 0.3081
    mnistlm import trained.nnt --out runs/imported
    mnistlm import changed.safetensors --edited --out runs/changed
    """
    from mnistlm import api
    from mnistlm.training.run_directory import find_default_directory, open_model_output

    if output_directory is None:
        output_directory = find_default_directory(source_path.stem, latest=False)
    with open_model_output(output_directory, overwrite, [source_path]) as save_model:
        imported = api.import_model(
            source_path,
            spec,
            data=data,
            classes=None if classes is None else classes.split(","),
            mean=_parse_numbers("--mean", mean),
            std=_parse_numbers("--std", std),
            input_range=_parse_numbers("--input-range", input_range),
            modules=dict(map(_parse_mapping, module_mappings)) if module_mappings else None,
            epsilon=epsilon,
            edited=edited,
            **data_options,
        )
        save_model(imported.model, imported.metadata)
    output.print_saved_model(imported.model, output_directory, as_json)


def _parse_numbers(option_name: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option_name} must be comma-separated numbers, got '{text}'") from None


def _parse_mapping(text: str) -> tuple[str, str]:
    layer_name, separator, module_name = text.partition("=")
    if not separator:
        raise InputError(f"--map must be LAYER=MODULE, such as C1=features.0, got '{text}'")
    return layer_name, module_name
