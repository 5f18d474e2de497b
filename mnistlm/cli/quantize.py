"""`mnistlm quantize`."""

from typing import Annotated, Any

from typer import Option

from mnistlm.cli import options, output


@options.add_dataset_options
def run_command(
    model_path: options.ModelArgument,
    output_directory: options.OutputDirectoryOption,
    bits: Annotated[int, Option(metavar="8|4|2", help="Bits for each weight.")] = 8,
    seed: Annotated[int, Option(min=0, help="Seed for drawing the calibration samples.")] = 0,
    data: options.RunDataOption = None,
    threads: options.ThreadsOption = None,
    overwrite: options.OverwriteFlag = False,
    as_json: options.JsonFlag = False,
    **data_options: Any,
) -> None:
    """Convert a model to integer weights of 8, 4 or 2 bits, and 8-bit activations.

    \b
    mnistlm quantize runs/tiny --bits 4 --out runs/tiny-4
    """
    from mnistlm import api
    from mnistlm.training.run_directory import open_model_output
    from mnistlm.visualization.console import print_message, print_result

    with open_model_output(output_directory, overwrite, [model_path]) as save_model:
        recogniser = api.load(model_path, threads=threads)
        quantized = recogniser.quantize(bits, data, seed=seed, **data_options)
        save_model(quantized.model, quantized.metadata)
    comparison = quantized.quantization
    assert comparison is not None
    if as_json:
        values = {"bits": bits, **output.get_field_values(comparison)}
        output.print_model_json(output_directory, values)
        return
    print_result(
        f"Errors in {comparison.patterns:,} {comparison.split} samples: "
        f"{comparison.errors_before:,} before quantization, {comparison.errors_after:,} after."
    )
    print_result(f"Saved in {output_directory}, with {bits}-bit weights and 8-bit activations.")
    output.suggest_evaluation(output_directory)
    print_message(f"      {output.format_command('export', output_directory, '--out', 'net.c')}")
