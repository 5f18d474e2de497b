"""Layout of the network diagram: a row for each layer, with arrows for the data flow.

Coordinates are SVG pixels, with y pointing down. Row 0 is the input.
"""

import math
from typing import NamedTuple

from mnistlm.spec import INPUT, Net, Shape
from mnistlm.spec.layer_table import LayerRow, build_layer_rows
from mnistlm.spec.summary import summarize_network
from mnistlm.utils.formatting import format_count, format_shape

ROW_HEIGHT = 64
ICON_COLUMN_WIDTH = 76
LANE_WIDTH = 10  # between parallel skip connections
ARROW_GAP = 3  # between an icon and the end of an arrow
CORNER_RADIUS = 6
# A skip connection leaves this far below a row's center and arrives this far above it.
SKIP_OFFSET = 3

# The icon of a layer with feature maps is a stack of rectangles.
MAX_MAP_SIDE = 34
MIN_MAP_SIDE = 6
MAX_STACK_DEPTH = 7
MAX_LITERAL_STACK_DEPTH = 3  # above this channel count, the depth is logarithmic
STACK_OFFSET = 2

# The icon of a layer with a 1×1 output is a row of squares.
UNIT_SIDE = 6
MAX_UNIT_COUNT = 10


class Rectangle(NamedTuple):
    left: float
    top: float
    width: float
    height: float


class Edge(NamedTuple):
    source_row: int
    target_row: int


Icon = list[Rectangle]  # from back to front


class DiagramRow(NamedTuple):
    name: str
    description: str  # the layer's type and activation
    sizes: str  # its output shape, parameters and connections
    icon: Icon
    is_trainable: bool


class Diagram(NamedTuple):
    width: int
    rows: list[DiagramRow]
    arrows: list[str]  # SVG paths between adjacent rows
    skip_connections: list[str]  # SVG paths through the left margin
    row_height: int = ROW_HEIGHT


def build_diagram(net: Net) -> Diagram:
    """Lay out the network's layers and the edges between them."""
    row_indices = {INPUT: 0} | {node.name: index for index, node in enumerate(net.nodes, 1)}
    edges = {
        Edge(row_indices[source], row_indices[node.name])
        for node in net.nodes
        for source in node.inputs
    }
    lanes = _assign_lanes([edge for edge in edges if edge.target_row > edge.source_row + 1])
    margin = LANE_WIDTH * (max(lanes.values()) + 1) if lanes else 0
    center_x = margin + ICON_COLUMN_WIDTH / 2

    shapes = [(net.channels, *net.input_size), *(node.shape for node in net.nodes)]
    icons = [
        _build_icon(shape, max(net.input_size), center_x, _get_center_y(row_index))
        for row_index, shape in enumerate(shapes)
    ]
    trainable_names = {node.name for node in net.nodes if node.tensor_shapes and not node.frozen}
    rows = [
        DiagramRow(
            name=row.name,
            description=", ".join(filter(None, (row.description, row.activation))),
            sizes=_format_sizes(row),
            icon=icon,
            is_trainable=row.name in trainable_names,
        )
        for row, icon in zip(build_layer_rows(summarize_network(net)), icons, strict=True)
    ]
    arrows = [_format_arrow_path(edge, icons, center_x) for edge in sorted(edges - lanes.keys())]
    skip_connections = [
        _format_skip_path(edge, icons, margin - LANE_WIDTH * lane) for edge, lane in lanes.items()
    ]
    return Diagram(margin + ICON_COLUMN_WIDTH, rows, arrows, skip_connections)


def _assign_lanes(edges: list[Edge]) -> dict[Edge, int]:
    """Give each edge the innermost free lane, shortest edge first. Lanes count from 1."""
    lanes: dict[Edge, int] = {}
    for edge in sorted(edges, key=lambda edge: (edge.target_row - edge.source_row, edge)):
        occupied = {lane for other, lane in lanes.items() if _edges_conflict(edge, other)}
        lanes[edge] = min(set(range(1, len(occupied) + 2)) - occupied)
    return lanes


def _edges_conflict(first: Edge, second: Edge) -> bool:
    """Edges from the same layer carry the same values, so they may share a lane."""
    overlap = first.source_row <= second.target_row and second.source_row <= first.target_row
    return overlap and first.source_row != second.source_row


def _get_center_y(row_index: int) -> float:
    return (row_index + 0.5) * ROW_HEIGHT


def _format_arrow_path(edge: Edge, icons: list[Icon], x: float) -> str:
    source_front = icons[edge.source_row][-1]
    start_y = source_front.top + source_front.height + ARROW_GAP
    end_y = icons[edge.target_row][0].top - ARROW_GAP
    return f"M{x} {start_y:.1f}V{end_y:.1f}"


def _format_skip_path(edge: Edge, icons: list[Icon], lane_x: float) -> str:
    start_x = icons[edge.source_row][0].left - ARROW_GAP
    start_y = _get_center_y(edge.source_row) + SKIP_OFFSET
    end_x = icons[edge.target_row][0].left - ARROW_GAP
    end_y = _get_center_y(edge.target_row) - SKIP_OFFSET
    return (
        f"M{start_x:.1f} {start_y}H{lane_x + CORNER_RADIUS}"
        f"Q{lane_x} {start_y} {lane_x} {start_y + CORNER_RADIUS}V{end_y - CORNER_RADIUS}"
        f"Q{lane_x} {end_y} {lane_x + CORNER_RADIUS} {end_y}H{end_x:.1f}"
    )


def _build_icon(shape: Shape, input_side: int, center_x: float, center_y: float) -> Icon:
    """Return the rectangles that depict an output of `shape` (channels, height, width)."""
    channel_count, map_height, map_width = shape
    if map_height == map_width == 1:
        unit_count = min(channel_count, MAX_UNIT_COUNT)
        left = center_x - UNIT_SIDE * unit_count / 2
        top = center_y - UNIT_SIDE / 2
        return [
            Rectangle(left + UNIT_SIDE * index, top, UNIT_SIDE, UNIT_SIDE)
            for index in range(unit_count)
        ]
    width = _scale_map_side(map_width, input_side)
    height = _scale_map_side(map_height, input_side)
    depth = channel_count
    if depth > MAX_LITERAL_STACK_DEPTH:
        depth = min(math.ceil(math.log2(channel_count)) + 1, MAX_STACK_DEPTH)
    offsets = [STACK_OFFSET * (index - (depth - 1) / 2) for index in range(depth)]
    return [
        Rectangle(center_x - width / 2 + offset, center_y - height / 2 + offset, width, height)
        for offset in offsets
    ]


def _scale_map_side(side: int, input_side: int) -> float:
    """Return the drawn length, which grows as the square root of the feature map's side."""
    return max(MAX_MAP_SIDE * math.sqrt(min(side / input_side, 1)), MIN_MAP_SIDE)


def _format_sizes(row: LayerRow) -> str:
    if len(row.output_shape) == 1:
        parts = [format_count(row.output_shape[0], "unit")]
    else:
        parts = [format_shape(row.output_shape)]
    if row.parameter_count:
        parts.append(format_count(row.parameter_count, "parameter"))
    if row.connection_count:
        parts.append(format_count(row.connection_count, "connection"))
    return " · ".join(parts)
