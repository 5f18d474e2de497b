"""A sparse linear layer, given as a list of (output unit, source unit, weight) links."""

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.ir import Tensor, make_offset_table
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.stages.base import TrainableStage
from mnistlm.engine.ops import BufferRef
from mnistlm.engine.weight_layout import Region
from mnistlm.spec import Node
from mnistlm.spec.wiring import BIAS_SOURCE

MATMUL_UNROLL = 4  # `sparse_matmul` takes this many terms at a time

# ([result, (offset of the result, end of its terms)], result count, [term, offset pair])
CsrArguments = tuple[BufferRef, int, BufferRef]


class SparseLinear(TrainableStage):
    """Needs samples in the lanes. y, dx and dw sum the links by output, by source and by weight."""

    def __init__(self, builder: PlanBuilder, x: Tensor, node: Node, region: Region) -> None:
        assert node.wiring
        super().__init__(builder, x)
        x.enable_ones_plane()
        self.y = self.allocate_output(node.shape)
        self._region = region
        self._link_outputs, self._link_sources, self._link_weights = node.wiring.links.T
        self._is_bias_link = self._link_sources == BIAS_SOURCE
        self._weight_offsets = FLOAT32_BYTES * region.indices[f"{node.name}.weight"]
        # Each link's byte offsets.
        self._link_w_offsets = self._weight_offsets[self._link_weights]
        self._link_y_offsets = self.y.unit_offsets[self._link_outputs]
        source_offsets = x.unit_offsets[self._link_sources]
        self._link_x_offsets = np.where(self._is_bias_link, x.nbytes, source_offsets)

    def emit_forward(self, weights: BufferRef) -> None:
        self._emit_linear(self.y, self.x, weights, abi.MODE_STORE)

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        tangent_y = self.allocate_tangent()
        self._emit_linear(tangent_y, tangent_x, weights, abi.MODE_STORE)
        return tangent_y

    def emit_weight_jvp(self, tangent_y: Tensor, direction: BufferRef, mode: int) -> None:
        self._emit_linear(tangent_y, self.x, direction, mode)

    def emit_gradients(
        self, x: Tensor | None, dy: Tensor, backward: BackwardPass, needs_dx: bool
    ) -> Tensor | None:
        if x is not None:
            self._emit_weight_gradient(backward.prepare_input(x), dy, backward)
        if not needs_dx:
            return None
        dx = self.builder.allocate_tensor("dx", self.x.shape)
        has_source = ~self._is_bias_link
        terms = make_offset_table(self._link_w_offsets, self._link_y_offsets)[has_source]
        csr = self._build_csr(dx.unit_offsets, self._link_sources[has_source], terms, MATMUL_UNROLL)
        self._emit_matmul(dx, backward.weights, dy, csr, abi.MODE_STORE)
        return dx

    def _emit_linear(self, y: Tensor, x: Tensor, weights: BufferRef, mode: int) -> None:
        terms = make_offset_table(self._link_w_offsets, self._link_x_offsets)
        csr = self._build_csr(y.unit_offsets, self._link_outputs, terms, MATMUL_UNROLL)
        self._emit_matmul(y, weights, x, csr, mode)

    def _emit_matmul(
        self, output: Tensor, weights: BufferRef, source: Tensor, csr: CsrArguments, mode: int
    ) -> None:
        layer_weights = self._region.locate_in(weights)
        for output_group, source_group in _pair_groups(output, source):
            self.builder.emit(
                "sparse_matmul", output_group, layer_weights, source_group, *csr, mode
            )

    def _emit_weight_gradient(self, x: Tensor, dy: Tensor, backward: BackwardPass) -> None:
        gradient = backward.allocate_block_gradient(self._region)
        terms = make_offset_table(self._link_y_offsets, self._link_x_offsets)
        csr = self._build_csr(self._weight_offsets, self._link_weights, terms, multiple=1)
        for index, (dy_group, x_group) in enumerate(_pair_groups(dy, x)):
            if backward.squares_sample_gradients:
                mode = abi.MODE_ADD_SQUARES
            else:
                mode = abi.MODE_ADD if index else abi.MODE_STORE
            self.builder.emit("sparse_weight_gradient", gradient, dy_group, x_group, *csr, mode)

    def _build_csr(
        self, result_offsets: np.ndarray, term_results: np.ndarray, terms: np.ndarray, multiple: int
    ) -> CsrArguments:
        """Group `terms` by `term_results`, their indices into `result_offsets`.

        Each result's terms are padded to `multiple` with the zero weight that ends the region.
        """
        term_counts = np.bincount(term_results, minlength=len(result_offsets))
        padding_counts = -term_counts % multiple
        ends = (term_counts + padding_counts).cumsum()
        zero_weight_offset = FLOAT32_BYTES * (self._region.size - 1)
        padded_terms = make_offset_table(np.full(ends[-1], zero_weight_offset), 0)
        order = np.argsort(term_results, kind="stable")
        preceding_padding = (padding_counts.cumsum() - padding_counts)[term_results[order]]
        padded_terms[np.arange(len(order)) + preceding_padding] = terms[order]
        return (
            self.builder.add_constant(make_offset_table(result_offsets, ends)),
            len(result_offsets),
            self.builder.add_constant(padded_terms),
        )


def _pair_groups(first: Tensor, second: Tensor) -> list[tuple[BufferRef, BufferRef]]:
    """Return the start of each group of samples in both tensors."""
    return [
        (first.ref.offset_by(in_first), second.ref.offset_by(in_second))
        for in_first, in_second in zip(first.group_offsets, second.group_offsets, strict=True)
    ]
