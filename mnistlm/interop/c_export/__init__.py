"""Generates a C99 source file and header for a model. They need no library and no heap.

generator          the source file, and its public functions
header             the header
preprocessing      inverts and resizes a raw crop
steps              groups layers into steps, each of which writes one buffer
memory_planner     the buffers' layout, and their offsets in the workspace
input_step         copies, deslants and scales the pixels
layer_step         the loops of one step: a kernel, its activation, and any fused pooling
convolution        the dense, sparse and depthwise kernels, and the choice among them
elementwise        the kernels of the other layers
arithmetic         what differs between a float model and a quantized one
constants          constant arrays in their narrowest types
dot_product        C functions that unpack weights and multiply them, with Arm DSP variants
runtime_functions  other C functions and macros
syntax             C expressions and statements, and escaping of users' text
"""

from mnistlm.interop.c_export.generator import CFiles, generate_c_files
from mnistlm.interop.c_export.header import describe_input
from mnistlm.interop.c_export.preprocessing import needs_cleaning

__all__ = ["CFiles", "describe_input", "generate_c_files", "needs_cleaning"]
