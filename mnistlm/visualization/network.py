"""A network's summary as a table of layers, and its compiled training step."""

from mnistlm.spec import Net
from mnistlm.spec.layer_table import TABLE_HEADERS, TEXT_COLUMN_COUNT, build_table_cells
from mnistlm.spec.summary import NetworkSummary
from mnistlm.visualization.console import print_heading, print_result, print_table


def print_network_summaries(summaries: list[NetworkSummary]) -> None:
    """Print one network's summary, or that of each member of an ensemble."""
    for number, summary in enumerate(summaries, 1):
        if number > 1:
            print_result()
        if len(summaries) > 1:
            print_result(f"Member {number} of {len(summaries)}", "bold")
        _print_network_summary(summary)


def _print_network_summary(summary: NetworkSummary) -> None:
    print_table(TABLE_HEADERS, build_table_cells(summary), TEXT_COLUMN_COUNT)
    print_result(f"\nLoss: {summary['loss']}")
    if "nonzero_parameters" in summary:
        print_result(f"Nonzero parameters: {summary['nonzero_parameters']:,}")
    if "bits" in summary:
        print_result(f"Quantized: {summary['bits']}-bit weights, 8-bit activations")
    for layer in summary["layers"]:
        if "table" in layer:
            legend = "a row for each input channel, a column for each output channel"
            print_heading(f"{layer['name']}: {legend}")
            print_result("\n".join(layer["table"]))


def print_training_plan(net: Net) -> None:
    """Print the schedules and kernel calls of one training step on this CPU."""
    from mnistlm.engine import format_plan
    from mnistlm.training.optimizers import create_optimizer

    optimizer = create_optimizer(net.spec)
    print_result("\n".join(format_plan(net, optimizer.get_engine_config(sample_count=1))))
