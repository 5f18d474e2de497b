"""Groups the channels that must be removed together, or not at all.

A channel-wise layer, such as pooling, `add` or `multiply`, joins its output channel c to channel c
of each input. A `concat` joins each output channel to the input channel that it copies. A grouped
convolution joins all the inputs and outputs of each group, because groups must keep equal sizes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mnistlm.spec import INPUT, Net, Node


@dataclass(frozen=True)
class ChannelGroups:
    """A partition of the output channels of all layers and of the input."""

    indices: dict[str, np.ndarray]  # by layer name: the group of each channel
    is_removable: np.ndarray  # [group]: hidden, and between unfrozen convolutions or dense layers

    @property
    def count(self) -> int:
        return len(self.is_removable)


def mixes_channels(node: Node) -> bool:
    """Return whether the layer's output channels are independent of its input's channel groups."""
    return not node.layer.is_channelwise and node.layer_type != "concat" and node.groups == 1


def find_channel_groups(net: Net) -> ChannelGroups:
    """Return the connected components of the graph of joined channels."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    channel_counts = {INPUT: net.channels} | {node.name: node.shape[0] for node in net.nodes}
    ends = np.cumsum(list(channel_counts.values()))
    vertex_count = int(ends[-1])
    vertices = dict(zip(channel_counts, np.split(np.arange(vertex_count), ends[:-1]), strict=True))
    edges = [np.zeros((2, 0), int)]
    for node in net.nodes:
        edges += map(np.stack, _iterate_joined_channels(node, vertices))
    first, second = np.hstack(edges)
    graph = coo_array((np.ones(len(first)), (first, second)), (vertex_count, vertex_count))
    group_count, labels = connected_components(graph, directed=False)
    indices = {name: labels[channels] for name, channels in vertices.items()}

    is_removable = np.ones(group_count, bool)
    is_removable[indices[INPUT]] = False
    is_removable[indices[net.nodes[-1].name]] = False
    for node in net.nodes:
        if node.frozen or (mixes_channels(node) and not node.is_matrix):
            is_removable[indices[node.name]] = False
            is_removable[indices[node.inputs[0]]] = False
    return ChannelGroups(indices, is_removable)


def _iterate_joined_channels(
    node: Node, vertices: dict[str, np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield pairs of equally long arrays of vertices, whose corresponding entries are joined."""
    outputs = vertices[node.name]
    inputs = [vertices[name] for name in node.inputs]
    if node.layer_type == "concat":
        yield outputs, np.concatenate(inputs)
    elif node.groups > 1:
        first_outputs = outputs[:: len(outputs) // node.groups]
        for channels in (outputs, inputs[0]):
            yield channels, first_outputs.repeat(len(channels) // node.groups)
    elif node.layer.is_channelwise:
        yield from ((outputs, channels) for channels in inputs)
