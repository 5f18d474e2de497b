"""Sums the second moments from which Kronecker factors are made, over the samples of a block."""

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.backward_pass import KroneckerPass
from mnistlm.engine.compiler.conv_geometry import ConvGeometry
from mnistlm.engine.compiler.gemm_tiling import Gemm
from mnistlm.engine.compiler.graph import StageGraph, VertexTensors
from mnistlm.engine.compiler.ir import Tensor, make_offset_table, outer_sum
from mnistlm.engine.compiler.stages.base import ConvolutionStage
from mnistlm.engine.kronecker_layout import Factor, FactorLayout, get_row_length
from mnistlm.engine.ops import SAMPLE_RECORDS
from mnistlm.spec import Net


class KroneckerMoments:
    """Emits Σ v·vᵀ for each factor of `layout`, and defers their reduction over the blocks.

    For an output factor, v is the gradient at the layer's output channels at one position. For an
    input factor, v is the layer's padded and centered input along that axis of a window, in
    any one group of channels.

    Attributes:
        input_vector_counts: By the name of an input factor, the vectors v of one sample.
    """

    def __init__(
        self, net: Net, graph: StageGraph, backward: KroneckerPass, layout: FactorLayout
    ) -> None:
        assert graph.builder.block.samples_in_lanes
        self._net = net
        self._builder = graph.builder
        self._backward = backward
        self._layout = layout
        self.input_vector_counts: dict[str, int] = {}
        stages = graph.get_stages(ConvolutionStage)
        self._stages = {name: stages[name] for name in layout.layers}

    def emit_output_moments(self, gradients: VertexTensors) -> None:
        """Emit the part of one backward pass, whose gradients at each stage have been retained."""
        gradients_by_stage = {vertex.stage: dy for vertex, dy in gradients.items()}
        for name, stage in self._stages.items():
            self._builder.layer_name = name
            dy = gradients_by_stage[stage]
            positions = dy.get_position_offsets(dy.shape[1:]).ravel()
            self._emit_moment(self._layout.layers[name].output, dy, dy.channel_offsets, positions)

    def emit_input_moments(self) -> None:
        """This changes the activations of padding samples, so emit it after the backward passes."""
        builder = self._builder
        sample_count = builder.block.sample_count
        valid = builder.allocate("valid", sample_count * FLOAT32_BYTES)
        builder.emit("mask_valid_samples", valid, SAMPLE_RECORDS, sample_count)
        for name, stage in self._stages.items():
            builder.layer_name = name
            x = stage.x
            extent = x.plane_count, x.plane_stride, x.block.group_count, x.group_stride
            builder.emit("zero_padding_samples", x.ref, valid, *extent)
            layer = self._layout.layers[name]
            node = self._net.nodes_by_name[name]
            geometry = ConvGeometry(x, stage.y, node, is_fully_connected=True)
            taps = geometry.x_taps.reshape(node.groups, *layer.weight_shape[1:])
            for axis, factor in enumerate(layer.inputs, start=1):
                offsets = np.moveaxis(taps, axis, 0).reshape(factor.size, -1)
                # Where windows overlap, the same vector v is in several. It is counted once.
                starts = np.unique(outer_sum(offsets[0], geometry.x_positions))
                self._emit_moment(factor, x, offsets[:, 0], starts)
                self.input_vector_counts[factor.name] = len(starts) // x.block.group_count

    def _emit_moment(
        self, factor: Factor, tensor: Tensor, entries: np.ndarray, starts: np.ndarray
    ) -> None:
        """Each v is the values of `tensor` at the byte offsets `entries` from one of `starts`."""
        total = self._backward.allocate_block_gradient(self._layout.regions[factor.name])
        row_stride = get_row_length(factor) * FLOAT32_BYTES
        terms = make_offset_table(starts, starts)
        for block in factor.blocks:
            rows = make_offset_table(entries[block], block * row_stride)
            columns = make_offset_table(entries[block], (block - block[0]) * FLOAT32_BYTES)
            gemm = Gemm("dot", tensor.ref, tensor.ref, rows, columns, terms)
            gemm.emit(self._builder, total, abi.MODE_ADD)
