"""`mnistlm export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mnistlm.cli import options, output


@options.add_dataset_options
def run_command(
    model_path: options.ModelArgument,
    output_path: Annotated[
        Path, Option("--out", metavar="FILE", help="The .onnx, .tflite or .c file to write.")
    ],
    data: options.RunDataOption = None,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Write a model as ONNX, as TFLite, or as plain C with a header.

    TFLite and quantized ONNX files are verified on the data before they are written.

    \b
    mnistlm export runs/default --out digits.onnx
    mnistlm export runs/tiny-8 --out digits.tflite
    mnistlm export runs/tiny-4 --out digits.c
    """
    from mnistlm import api
    from mnistlm.visualization.console import print_result

    summary = api.load(model_path).export(output_path, data, **data_options)
    if as_json:
        output.print_json(summary)
        return
    if "header" in summary:
        print_result(
            f"Wrote {output_path} and {summary['header']}. Call {summary['function']}(pixels)."
        )
        print_result(
            f"Constants: {summary['constant_bytes']:,} bytes. RAM: {summary['ram_bytes']:,} bytes."
        )
        print_result(f"About {summary['instructions']:,} instructions per image on a Cortex-M4.")
    elif "operators" in summary:
        print_result(f"Wrote {output_path}: {summary['dtype']}, {summary['file_bytes']:,} bytes.")
        print_result(_format_agreement("LiteRT", summary))
        print_result(f"Operators: {', '.join(summary['operators'])}")
    else:
        print_result(f"Wrote {output_path}. {_format_agreement('ONNX Runtime', summary)}")
    for key, text in summary["input"].items():
        print_result(f"{key.replace('_', ' ').capitalize()}: {text}")


def _format_agreement(runtime: str, summary: dict[str, Any]) -> str:
    return (
        f"{runtime}'s scores are within {summary['gap']:.1e} of mnistlm's, and its label differs "
        f"for {summary['differing_labels']:,} of {summary['patterns']:,} images."
    )
