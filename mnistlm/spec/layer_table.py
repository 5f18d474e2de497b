"""A network's layers as a table: its rows, and their plain text and HTML."""

import html
from typing import NamedTuple

from mnistlm.spec.network import INPUT_NAME
from mnistlm.spec.summary import LayerSummary, NetworkSummary
from mnistlm.utils.formatting import format_shape

TEXT_COLUMN_COUNT = 4  # the first columns align left, and the counts after them right
TABLE_HEADERS = ("layer", "type", "activation", "output", "parameters", "connections")
INPUT_SEPARATORS = {"add": " + ", "multiply": " × "}  # by layer type


class LayerRow(NamedTuple):
    """One row of the layer table. The input's row has no counts."""

    name: str
    description: str  # such as "conv 5×5 /2 of C1, frozen"
    activation: str
    output_shape: tuple[int, ...]  # (units,), (height, width) or (channels, height, width)
    parameter_count: int | None
    connection_count: int | None


def build_layer_rows(summary: NetworkSummary) -> list[LayerRow]:
    """Return a row for the input, and one for each layer."""
    input_shape = tuple(summary["input"])
    if summary["channels"] > 1:
        input_shape = (summary["channels"], *input_shape)
    rows = [LayerRow(INPUT_NAME, "", "", input_shape, None, None)]
    for layer in summary["layers"]:
        channel_count, *spatial_size = layer["shape"]
        rows.append(
            LayerRow(
                name=layer["name"],
                description=_format_layer_description(layer, previous_name=rows[-1].name),
                activation=layer["activation"] or "",
                output_shape=(channel_count,) if spatial_size == [1, 1] else tuple(layer["shape"]),
                parameter_count=layer["parameters"],
                connection_count=layer["connections"],
            )
        )
    return rows


def _format_layer_description(layer: LayerSummary, previous_name: str) -> str:
    """Return the layer's type and kernel, and its stride and inputs unless they are the default."""
    description = layer["type"]
    if "kernel" in layer:
        description += f" {format_shape(layer['kernel'])}"
        stride = layer["stride"]
        default_stride = (1, 1) if layer["type"] == "conv" else layer["kernel"]
        if stride != default_stride:
            description += f" /{stride[0] if stride[0] == stride[1] else format_shape(stride)}"
    if "dilation" in layer:
        description += f", dilation {format_shape(layer['dilation'])}"
    if "groups" in layer:
        description += f", {layer['groups']} groups"
    if layer["inputs"] != [previous_name]:
        separator = INPUT_SEPARATORS.get(layer["type"], ", ")
        description += f" of {separator.join(layer['inputs'])}"
    if layer["frozen"]:
        description += ", frozen"
    return description


def build_table_cells(summary: NetworkSummary) -> list[list[str]]:
    """Return the cells under TABLE_HEADERS: the input, each layer, and the totals."""
    cells = []
    for row in build_layer_rows(summary):
        counts = row.parameter_count, row.connection_count
        count_cells = ["" if count is None else f"{count:,}" for count in counts]
        shape = format_shape(row.output_shape)
        cells.append([row.name, row.description, row.activation, shape, *count_cells])
    totals = [f"{summary['parameters']:,}", f"{summary['connections']:,}"]
    return [*cells, ["total", "", "", "", *totals]]


class LayerTables:
    """The layer table of each member of a model. It shows as text, and in a notebook as HTML."""

    def __init__(self, summaries: list[NetworkSummary]) -> None:
        self._tables = [[list(TABLE_HEADERS), *build_table_cells(each)] for each in summaries]

    def __repr__(self) -> str:
        return "\n\n".join(map(_format_text_table, self._tables))

    def _repr_html_(self) -> str:
        return "".join(map(_format_html_table, self._tables))


def _format_text_table(rows: list[list[str]]) -> str:
    # A layer's name is the user's text, and must not control the terminal.
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(width) if index < TEXT_COLUMN_COUNT else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _format_html_table(rows: list[list[str]]) -> str:
    html_rows = []
    for row_index, row in enumerate(rows):
        tag = "td" if row_index else "th"
        cells = []
        for index, cell in enumerate(row):
            alignment = "left" if index < TEXT_COLUMN_COUNT else "right"
            cells.append(f'<{tag} style="text-align: {alignment}">{html.escape(cell)}</{tag}>')
        html_rows.append(f"<tr>{''.join(cells)}</tr>")
    return f"<table>{''.join(html_rows)}</table>"
