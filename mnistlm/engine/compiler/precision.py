"""The precision of a direct convolution's operands. Sums are always accumulated in float32."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.gemm_tiling import Gemm
from mnistlm.engine.compiler.ir import Tensor
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import BufferRef
from mnistlm.engine.target import VECTOR_BYTES
from mnistlm.engine.weight_layout import Region

PACKING_TASK_BYTES = 1 << 17  # of weights that one prelude task converts


class Operand(NamedTuple):
    """A GEMM operand in the precision of the product."""

    ref: BufferRef
    pair_stride: int  # bytes between two terms of the reduction that bfloat16 packs together


class Float32Precision:
    """Uses operands as they are."""

    def __init__(self, builder: PlanBuilder) -> None:
        self.builder = builder

    def convert_weights(self, weights: BufferRef, region: Region, pair_stride: int) -> Operand:
        """Convert one layer's weights, which start at `weights`."""
        return Operand(weights, pair_stride)

    def convert_tensor(self, tensor: Tensor, pair_stride: int, with_ones: bool = False) -> Operand:
        """Convert `tensor`, and its plane of ones too if `with_ones`."""
        return Operand(tensor.ref, pair_stride)

    def convert_gemm(self, gemm: Gemm, a: Operand, b: Operand) -> list[Gemm]:
        """Return products whose sum is `gemm`, given its converted operands."""
        return [gemm]


class Bfloat16Precision(Float32Precision):
    """Copies each operand with two bfloat16 in place of each float32, so no offset changes.

    The two are the value itself and the one `pair_stride` bytes after it.
    """

    def convert_weights(self, weights: BufferRef, region: Region, pair_stride: int) -> Operand:
        nbytes = FLOAT32_BYTES * region.size
        packed = self.builder.allocate_shared("w16", nbytes)
        end = _count_packable_bytes(nbytes, pair_stride)
        for start in range(0, end, PACKING_TASK_BYTES):
            with self.builder.open_prelude_task():
                self.builder.emit(
                    "pack_bfloat16",
                    packed.offset_by(start),
                    weights.offset_by(start),
                    min(PACKING_TASK_BYTES, end - start),
                    pair_stride,
                )
        return Operand(packed, pair_stride)

    def convert_tensor(self, tensor: Tensor, pair_stride: int, with_ones: bool = False) -> Operand:
        nbytes = tensor.nbytes + tensor.plane_stride if with_ones else tensor.nbytes
        packed = self.builder.allocate("x16", nbytes, zeroed=False)
        packable_bytes = _count_packable_bytes(nbytes, pair_stride)
        self.builder.emit("pack_bfloat16", packed, tensor.ref, packable_bytes, pair_stride)
        return Operand(packed, pair_stride)

    def convert_gemm(self, gemm: Gemm, a: Operand, b: Operand) -> list[Gemm]:
        """Terms that have no partner make a second product, in float32."""
        paired_terms, single_terms = _pair_terms(gemm.terms, a.pair_stride, b.pair_stride)
        parts = (
            replace(gemm, a=a.ref, b=b.ref, terms=paired_terms, is_bfloat16=True),
            replace(gemm, terms=single_terms),
        )
        return [part for part in parts if len(part.terms)]


def _pair_terms(terms: np.ndarray, a_stride: int, b_stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Greedily pair terms that are the strides apart. Return each pair's first, and the rest."""
    ordered_terms = [(a_offset, b_offset) for a_offset, b_offset in terms.tolist()]
    remaining = set(ordered_terms)
    paired_terms = []
    single_terms = []
    for term in ordered_terms:
        if term not in remaining:
            continue
        remaining.remove(term)
        partner = term[0] + a_stride, term[1] + b_stride
        if partner in remaining:
            remaining.remove(partner)
            paired_terms.append(term)
        else:
            single_terms.append(term)
    return np.array(paired_terms), np.array(single_terms)


def _count_packable_bytes(nbytes: int, pair_stride: int) -> int:
    """Leave out the last vectors, which can only be the second of a pair."""
    return max(nbytes - pair_stride // VECTOR_BYTES * VECTOR_BYTES, 0)
