"""The names of the generated kernels, and the compilation unit that each kernel belongs to.

A unit is compiled, cached and loaded as a whole, when one of its kernels is first needed.
"""

from enum import StrEnum
from typing import NamedTuple

from mnistlm.engine.target import VECTOR_UNITS, get_target
from mnistlm.engine.winograd_matrices import OUTPUT_TILE_SIZES


class CompilationUnit(StrEnum):
    CORE = "core"  # what every net needs
    WINOGRAD = "winograd"
    BFLOAT16 = "bfloat16"
    DEPTHWISE = "depthwise"
    INTEGER = "integer"  # for quantized models
    SEQUENCE = "sequence"  # for nets with the CTC loss


# The object files of a unit are compiled in parallel; `kernels/__main__.py` builds each by name.
OBJECT_FILES = {
    CompilationUnit.CORE: ("gemm", "layers"),
    CompilationUnit.WINOGRAD: ("winograd",),
    CompilationUnit.BFLOAT16: ("gemm_bfloat16",),
    CompilationUnit.DEPTHWISE: ("depthwise",),
    CompilationUnit.INTEGER: ("gemm_int16", "integer"),
    CompilationUnit.SEQUENCE: ("sequence",),
}
DEPTHWISE_KERNELS = ("depthwise_conv", "depthwise_weight_gradient")
INTEGER_KERNEL_PREFIX = "integer_"  # of the unit's kernels, other than the GEMMs
MAX_INTEGER_TILE_HEIGHT = 8  # each row needs a general register for its pointer
SEQUENCE_KERNELS = ("ctc_loss", "rasterize_line")


class GemmKernel(NamedTuple):
    """One of the kernels that `kernels/gemm.py` or `kernels/integer_gemm.py` generates."""

    kind: str  # "outer" or "dot"; or "int16"
    tile_rows: int
    tile_columns: int
    bfloat16: bool = False

    @property
    def name(self) -> str:
        """For example "gemm_outer_4x6" or "gemm_bf16_dot_2x3"."""
        prefix = "gemm_bf16" if self.bfloat16 else "gemm"
        return f"{prefix}_{self.kind}_{self.tile_rows}x{self.tile_columns}"


class WinogradKernel(NamedTuple):
    """One of the kernels that `kernels/winograd.py` generates."""

    operand: str  # "input", "output" or "kernel" (the convolution's filter)
    spatial_size: int  # side of the operand's tile: n, m or r, in that order
    transformed_size: int  # n
    direction: str  # "to_points", or its transpose "to_spatial"

    @property
    def name(self) -> str:
        """For example "winograd_input_6_to_points" or "winograd_output_4_6_to_spatial"."""
        sizes = str(self.transformed_size)
        if self.operand != "input":
            sizes = f"{self.spatial_size}_{sizes}"
        return f"winograd_{self.operand}_{sizes}_{self.direction}"


def list_gemm_kernels(*, bfloat16: bool) -> dict[str, GemmKernel]:
    """Return the GEMM kernels of one precision that fit the target CPU, by name."""
    kernels = [
        GemmKernel(kind, rows, columns, bfloat16)
        for kind in ("outer", "dot")
        for rows, columns in get_target().tile_shapes
    ]
    return {kernel.name: kernel for kernel in kernels}


def get_integer_tile_heights() -> dict[int, int]:
    """Return the most rows that an int16 GEMM tile can have, by its width in vectors."""
    # Besides its sums and weights, a tile needs registers for one input and one product.
    free_count = VECTOR_UNITS[get_target().instruction_set].register_count - 2
    return {width: min(free_count // width - 1, MAX_INTEGER_TILE_HEIGHT) for width in (1, 2, 3)}


def list_integer_gemm_kernels() -> dict[str, GemmKernel]:
    """Return the int16 GEMM kernels that fit the target CPU, by name."""
    kernels = [
        GemmKernel("int16", height, width)
        for width, max_height in get_integer_tile_heights().items()
        for height in range(1, max_height + 1)
    ]
    return {kernel.name: kernel for kernel in kernels}


def get_integer_winograd_name(operand: str, tile_side: int) -> str:
    """`operand` is "input" or "output"."""
    return f"{INTEGER_KERNEL_PREFIX}winograd_{operand}_{tile_side}"


def list_winograd_kernels() -> dict[str, WinogradKernel]:
    """Return the transforms of every supported F(m, r), by name."""
    kernels = []
    for r, output_sizes in OUTPUT_TILE_SIZES.items():
        for m in output_sizes:
            n = m + r - 1
            for operand, spatial_size in {"input": n, "output": m, "kernel": r}.items():
                kernels.append(WinogradKernel(operand, spatial_size, n, "to_points"))
                kernels.append(WinogradKernel(operand, spatial_size, n, "to_spatial"))
    return {kernel.name: kernel for kernel in kernels}


def find_compilation_unit(kernel_name: str) -> CompilationUnit:
    if kernel_name in DEPTHWISE_KERNELS:
        return CompilationUnit.DEPTHWISE
    if kernel_name in SEQUENCE_KERNELS:
        return CompilationUnit.SEQUENCE
    if kernel_name.startswith(INTEGER_KERNEL_PREFIX) or kernel_name in list_integer_gemm_kernels():
        return CompilationUnit.INTEGER
    if kernel_name in list_winograd_kernels():
        return CompilationUnit.WINOGRAD
    if kernel_name in list_gemm_kernels(bfloat16=True):
        return CompilationUnit.BFLOAT16
    return CompilationUnit.CORE
