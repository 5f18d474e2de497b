"""The CPU that kernels are compiled for, and the register tiles that fit it."""

import os
from functools import cache
from itertools import product
from typing import NamedTuple

import llvmlite.binding as llvm
from msgspec import Struct

from mnistlm.engine import abi


class VectorUnit(NamedTuple):
    lanes: int  # float32 values in a vector
    register_count: int


VECTOR_UNITS = {
    "avx512": VectorUnit(lanes=16, register_count=32),
    "avx2": VectorUnit(lanes=8, register_count=16),
    "neon": VectorUnit(lanes=4, register_count=32),
    "sse": VectorUnit(lanes=4, register_count=16),
}
# A tile keeps a pointer to each of its rows and columns, and x86 has about 11 free registers.
MAX_TILE_POINTERS = 11
TILE_SIDES = (1, 2, 3, 4, 5, 6, 8, 10)


class Target(Struct, frozen=True):
    cpu: str  # LLVM's name, such as "znver3"
    features: str  # LLVM's list, such as "+avx,+avx2,-avx512f"
    instruction_set: str  # a key of VECTOR_UNITS

    @property
    def lanes(self) -> int:
        return VECTOR_UNITS[self.instruction_set].lanes

    @property
    def has_bfloat16(self) -> bool:
        return "+avx512bf16" in self.features.split(",")

    @property
    def tile_shapes(self) -> list[tuple[int, int]]:
        """The (rows, columns) of every GEMM tile that fits in the registers."""
        shapes = product(TILE_SIDES, TILE_SIDES)
        return [shape for shape in shapes if self._fits_in_registers(*shape)]

    def _fits_in_registers(self, rows: int, columns: int) -> bool:
        # The accumulators, the operands of the shorter side, and one operand of the longer side.
        vector_count = rows * columns + min(rows, columns) + 1
        register_count = VECTOR_UNITS[self.instruction_set].register_count
        return vector_count <= register_count and rows + columns <= MAX_TILE_POINTERS


@cache
def get_target() -> Target:
    """Return the host CPU, or the one named by NUMBA_CPU_NAME and NUMBA_CPU_FEATURES.

    MNISTLM_VECTORS overrides the vector width and the tiles, so that tests can run those of
    another CPU: LLVM splits vectors that are too wide for the host.
    """
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        is_generic = os.environ.get("NUMBA_CPU_NAME") == "generic"
        features = "" if is_generic else llvm.get_host_cpu_features().flatten()
    instruction_set = os.environ.get("MNISTLM_VECTORS") or _detect_instruction_set(features)
    return Target(cpu, features, instruction_set)


def _detect_instruction_set(features: str) -> str:
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return "neon"
    flags = features.split(",")
    if "+avx512f" in flags:
        return "avx512"
    return "avx2" if "+avx" in flags else "sse"


def create_target_machine() -> llvm.TargetMachine:
    """Return LLVM's code generator for `get_target()`."""
    target = get_target()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


LANES = get_target().lanes
VECTOR_BYTES = LANES * abi.FLOAT32_BYTES
