"""Compiles one object file: `python -m mnistlm.engine.kernels OBJECT_NAME OUTPUT_PATH`."""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

import msgspec
from llvmlite import binding as llvm
from llvmlite import ir
from numba import cfunc, types

from mnistlm.engine.abi import ParameterKind
from mnistlm.engine.kernels import gemm, integer_gemm, integer_winograd, winograd
from mnistlm.engine.kernels.simd import KERNELS_BY_MODULE, NUMBA_OPTIONS
from mnistlm.engine.ops import Parameter
from mnistlm.engine.target import create_target_machine

Signatures = dict[str, tuple[Parameter, ...]]  # by kernel name
BuiltModule = tuple[llvm.ModuleRef, Signatures]

LAYER_MODULES = (
    "activation",
    "augment",
    "batch_norm",
    "data_movement",
    "dropout",
    "elementwise",
    "loss",
    "optimizer",
    "pooling",
    "scheduler",
    "sparse",
)
SEQUENCE_MODULES = ("ctc", "rasterizer")


def build_gemm_module(machine: llvm.TargetMachine, *, bfloat16: bool) -> BuiltModule:
    """The generated IR is already in its final form, so it skips the optimizer."""
    ir_module = ir.Module()
    signatures = gemm.emit_kernels(ir_module, bfloat16=bfloat16)
    return _parse_module(str(ir_module), machine), signatures


def build_integer_gemm_module(machine: llvm.TargetMachine) -> BuiltModule:
    ir_module = ir.Module()
    signatures = integer_gemm.emit_kernels(ir_module) | integer_winograd.emit_kernels(ir_module)
    module = _parse_module(str(ir_module), machine)
    _optimize_module(module, machine)
    return module, signatures


def build_winograd_module(machine: llvm.TargetMachine) -> BuiltModule:
    ir_module = ir.Module()
    signatures = winograd.emit_kernels(ir_module)
    module = _parse_module(str(ir_module), machine)
    _optimize_module(module, machine)
    return module, signatures


def build_numba_module(machine: llvm.TargetMachine, module_names: tuple[str, ...]) -> BuiltModule:
    """Compile and link the `@kernel` functions of some of this package's modules."""
    module = _parse_module("", machine)
    signatures = {}
    for module_name in module_names:
        source_module = importlib.import_module(f"{__package__}.{module_name}")
        for function in KERNELS_BY_MODULE[source_module.__name__]:
            signatures[function.__name__] = _get_parameters(function)
            module.link_in(_compile_function(function))
    _optimize_module(module, machine)
    if any(function.name == "numba_do_raise" for function in module.functions):
        sys.exit("a kernel can raise an exception (from a range with a variable step?)")
    return module, signatures


def _parse_module(llvm_assembly: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(llvm_assembly)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    return module


def _get_parameters(function: Callable[..., None]) -> tuple[Parameter, ...]:
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.annotation is int:
            kind = ParameterKind.INTEGER
        else:
            _, kind = get_args(parameter.annotation)
        parameters.append(Parameter(name, kind))
    return tuple(parameters)


def _compile_function(function: Callable[..., None]) -> llvm.ModuleRef:
    """Return a module whose only public symbol is the kernel, under its Python name."""
    argument_types = [types.int64] * len(inspect.signature(function).parameters)
    compiled = cfunc(types.none(*argument_types), **NUMBA_OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    # Internal helpers are inlined, which removes numba's unused calls into Python.
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != compiled.native_name:
            symbol.linkage = "internal"
    module.get_function(compiled.native_name).name = function.__name__
    return module


def _optimize_module(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False  # unrolled loops spill their accumulators
    options.loop_vectorization = False  # the kernels use explicit vectors
    options.slp_vectorization = False
    pass_builder = llvm.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)


# The keys are the names in `kernel_catalog.OBJECT_FILES`.
MODULE_BUILDERS: dict[str, Callable[[llvm.TargetMachine], BuiltModule]] = {
    "gemm": partial(build_gemm_module, bfloat16=False),
    "gemm_bfloat16": partial(build_gemm_module, bfloat16=True),
    "gemm_int16": build_integer_gemm_module,
    "integer": partial(build_numba_module, module_names=("integer",)),
    "winograd": build_winograd_module,
    "layers": partial(build_numba_module, module_names=LAYER_MODULES),
    "depthwise": partial(build_numba_module, module_names=("depthwise",)),
    "sequence": partial(build_numba_module, module_names=SEQUENCE_MODULES),
}


def write_object_file(object_name: str, output_path: str) -> None:
    """Write the fields of a `kernel_cache.ObjectFile` as MessagePack."""
    machine = create_target_machine()
    module, signatures = MODULE_BUILDERS[object_name](machine)
    fields = {"code": machine.emit_object(module), "signatures": signatures}
    Path(output_path).write_bytes(msgspec.msgpack.encode(fields))


if __name__ == "__main__":
    write_object_file(*sys.argv[1:])
