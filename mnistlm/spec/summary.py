"""A network's layers and sizes as JSON-compatible data: the result of `describe --json`."""

from typing import Any, NotRequired, TypedDict

from mnistlm.spec.connection_tables import format_connection_table
from mnistlm.spec.input_coverage import find_unused_pixels
from mnistlm.spec.layers import Node
from mnistlm.spec.network import INPUT_NAME, Net


class LayerSummary(TypedDict):
    """One layer. Pairs are (height, width)."""

    name: str
    type: str
    inputs: list[str]
    frozen: bool
    activation: str | None
    shape: list[int]  # of the output: channels, height, width
    parameters: int
    connections: int
    kernel: NotRequired[tuple[int, int]]
    stride: NotRequired[tuple[int, int]]
    padding: NotRequired[tuple[int, ...]]  # if it is asymmetric: top, left, bottom, right
    dilation: NotRequired[tuple[int, int]]
    groups: NotRequired[int]
    table: NotRequired[list[str]]  # a sparse connection table, with one row per input channel


class UnusedPixelsSummary(TypedDict):
    """The input pixels that no output depends on; see `find_unused_pixels`."""

    count: int
    rows: list[int]
    columns: list[int]


class NetworkSummary(TypedDict):
    """One network. The last three keys describe a trained model."""

    input: list[int]  # height, width
    channels: int
    loss: str
    parameters: int
    connections: int
    layers: list[LayerSummary]
    unused_pixels: NotRequired[UnusedPixelsSummary]
    nonzero_parameters: NotRequired[int]
    classes: NotRequired[tuple[str, ...]]
    bits: NotRequired[int]  # per weight, if it is quantized


def summarize_network(net: Net) -> NetworkSummary:
    """Return the shapes and counts of the network and of each layer."""
    summary = NetworkSummary(
        input=list(net.input_size),
        channels=net.channels,
        loss=net.loss.name,
        parameters=net.parameter_count,
        connections=net.connection_count,
        layers=[_summarize_layer(node) for node in net.nodes],
    )
    unused_pixels = find_unused_pixels(net)
    if unused_pixels:
        summary["unused_pixels"] = UnusedPixelsSummary(
            count=unused_pixels.pixel_count,
            rows=list(unused_pixels.rows),
            columns=list(unused_pixels.columns),
        )
    return summary


def merge_member_summaries(members: list[NetworkSummary]) -> dict[str, Any]:
    """Return the totals over an ensemble's members, or a single network's summary unchanged."""
    if len(members) == 1:
        return dict(members[0])
    layers = [
        {**layer, "name": f"{index}/{layer['name']}"}
        for index, member in enumerate(members)
        for layer in member["layers"]
    ]
    return {
        "parameters": sum(member["parameters"] for member in members),
        "nonzero_parameters": sum(member["nonzero_parameters"] for member in members),
        "connections": sum(member["connections"] for member in members),
        "layers": layers,
        "classes": members[0]["classes"],
        "members": members,
    }


def _summarize_layer(node: Node) -> LayerSummary:
    summary = LayerSummary(
        name=node.name,
        type=node.layer_type,
        inputs=[name or INPUT_NAME for name in node.inputs],
        frozen=node.frozen,
        activation=getattr(node.layer, "activation", None),
        shape=list(node.shape),
        parameters=node.parameter_count,
        connections=node.connection_count,
    )
    if hasattr(node.layer, "kernel"):
        summary["kernel"] = node.kernel
        summary["stride"] = node.stride
        summary["padding"] = node.padding[:2] if node.padding.is_symmetric else tuple(node.padding)
    if node.dilation != (1, 1):
        summary["dilation"] = node.dilation
    if node.groups > 1:
        summary["groups"] = node.groups
    if node.connection_table is not None and not node.connection_table.all():
        summary["table"] = format_connection_table(node.connection_table)
    return summary
