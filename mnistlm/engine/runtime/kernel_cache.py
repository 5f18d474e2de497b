"""Loads the compiled kernels into the process, compiling and caching them on first use.

Numba runs in a subprocess, and only its object code is cached, so this process never imports it.
A cache file is named by a hash of everything that its code depends on. It starts with a checksum,
and is written atomically under a lock.
"""

import ctypes
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import msgspec

from mnistlm.engine.kernel_catalog import OBJECT_FILES, CompilationUnit, find_compilation_unit
from mnistlm.engine.ops import Kernel, Parameter
from mnistlm.engine.runtime.cache_directory import (
    FILE_MODE,
    find_distrust_reason,
    iterate_cache_directories,
    prepare_cache_directory,
)
from mnistlm.engine.target import create_target_machine, get_target
from mnistlm.errors import RunError
from mnistlm.utils.atomic_write import write_atomically
from mnistlm.utils.diagnostics import Diagnostic, log_diagnostics
from mnistlm.utils.locking import hold_file_lock

ENGINE_DIRECTORY = Path(__file__).parents[1]
# Every source file that the machine code depends on, relative to ENGINE_DIRECTORY.
SOURCE_PATTERNS = (
    "abi.py",
    "integer_winograd_matrices.py",
    "kernel_catalog.py",
    "ops.py",
    "target.py",
    "winograd_matrices.py",
    "../spec/values.py",
    "kernels/*.py",
)
CHECKSUM_BYTES = 32  # SHA-256
NAME_HASH_LENGTH = 24  # hexadecimal digits in a cache file's name

logger = logging.getLogger(__name__)


class ObjectFile(msgspec.Struct):
    """The output of one compiler subprocess."""

    code: bytes
    signatures: dict[str, tuple[Parameter, ...]]  # by kernel name


class UnusableCacheDirectory(Diagnostic, frozen=True):
    directory: Path
    reason: str

    def format_message(self) -> str:
        return (
            f"Cannot cache the kernels in {self.directory} ({self.reason}). Set MNISTLM_CACHE to "
            "a directory that only you can write to."
        )


_load_lock = threading.Lock()
_kernels: dict[str, Kernel] = {}
_execution_engines: dict[CompilationUnit, llvm.ExecutionEngine] = {}  # they own the loaded code
if hasattr(os, "register_at_fork"):  # a child must not inherit a lock that no thread will release
    os.register_at_fork(
        before=_load_lock.acquire,
        after_in_parent=_load_lock.release,
        after_in_child=_load_lock.release,
    )


def get_kernel(name: str) -> Kernel:
    """Return a kernel by name, loading its compilation unit if necessary."""
    if name not in _kernels:
        load_kernels(find_compilation_unit(name))
    return _kernels[name]


@cache
def get_scheduler() -> Callable[[int, int, int, int], None]:
    """Return `kernels.scheduler.run_job` as a callable. ctypes releases the GIL while it runs."""
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
    return prototype(get_kernel("run_job").address)


def load_kernels(unit: CompilationUnit = CompilationUnit.CORE) -> None:
    """Load a compilation unit unless it is loaded. If it is not cached, this takes some seconds."""
    with _load_lock:
        if unit in _execution_engines:
            return
        object_files = fetch_object_files(unit)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine())
        for object_file in object_files:
            engine.add_object_file(llvm.ObjectFileRef.from_data(object_file.code))
        engine.finalize_object()
        for object_file in object_files:
            for name, parameters in object_file.signatures.items():
                _kernels[name] = Kernel(name, engine.get_function_address(name), parameters)
        _execution_engines[unit] = engine


def fetch_object_files(unit: CompilationUnit) -> list[ObjectFile]:
    """Return a unit's object code from the first usable cache directory, compiling on a miss."""
    file_name = _compute_file_name(unit)
    compile_once = cache(partial(compile_unit, unit))
    for directory in iterate_cache_directories():
        try:
            prepare_cache_directory(directory)
            path = directory / file_name
            return _read_cache_file(path) or _fill_cache_file(path, compile_once)
        except OSError as error:
            _warn_once(UnusableCacheDirectory(directory, error.strerror or str(error)))
    return compile_once()


@cache
def _warn_once(diagnostic: UnusableCacheDirectory) -> None:
    log_diagnostics(logger, [diagnostic])


def get_cache_path(unit: CompilationUnit = CompilationUnit.CORE) -> Path:
    """Return the path of a unit's cache file in the preferred directory."""
    return next(iterate_cache_directories()) / _compute_file_name(unit)


def _compute_file_name(unit: CompilationUnit) -> str:
    toolchain = repr((get_target(), llvm.get_process_triple(), llvmlite.__version__))
    digest = hashlib.sha256(toolchain.encode())
    for pattern in SOURCE_PATTERNS:
        for path in sorted(ENGINE_DIRECTORY.glob(pattern)):
            digest.update(path.read_bytes())
    return f"{unit}-{digest.hexdigest()[:NAME_HASH_LENGTH]}.bin"


def _read_cache_file(path: Path) -> list[ObjectFile] | None:
    """Return None if the file is missing, unreadable, corrupt, or writable by another user."""
    try:
        with path.open("rb") as file:
            # Checking the open file leaves no interval in which the path could be swapped.
            if find_distrust_reason(os.fstat(file.fileno())):
                return None
            checksum = file.read(CHECKSUM_BYTES)
            payload = file.read()
    except (FileNotFoundError, PermissionError):
        return None
    if hashlib.sha256(payload).digest() != checksum:
        return None
    return msgspec.msgpack.decode(payload, type=list[ObjectFile])


def _fill_cache_file(path: Path, compile_once: Callable[[], list[ObjectFile]]) -> list[ObjectFile]:
    # The lock only saves duplicate work: without it, the atomic write still keeps the file whole.
    with hold_file_lock(path.with_suffix(".lock")):
        object_files = _read_cache_file(path)  # another process may have compiled it meanwhile
        if object_files is None:
            object_files = compile_once()
            payload = msgspec.msgpack.encode(object_files)
            # The write keeps an existing file's mode, so start from one that is not shared.
            path.unlink(missing_ok=True)
            path.touch(FILE_MODE)
            write_atomically(path, hashlib.sha256(payload).digest() + payload)
    return object_files


def compile_unit(unit: CompilationUnit) -> list[ObjectFile]:
    """Compile a unit's object files in parallel subprocesses."""
    logger.info(
        f"Compiling the {unit} kernels for this CPU. This takes a few seconds, the first time only."
    )
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_compile_object_file, OBJECT_FILES[unit]))


def _compile_object_file(object_name: str) -> ObjectFile:
    environment = dict(os.environ)
    environment.pop("NUMBA_DISABLE_JIT", None)
    environment["NUMBA_OPT"] = "0"  # the subprocess optimizes once, after linking
    # The subprocess must import this same copy of the package.
    environment["PYTHONPATH"] = os.pathsep.join([str(ENGINE_DIRECTORY.parents[1]), *sys.path])
    with tempfile.TemporaryDirectory() as directory:
        # The result comes back in a file, because a start-up hook may print to stdout.
        output = Path(directory, object_name)
        command = [sys.executable, "-P", "-m", "mnistlm.engine.kernels", object_name, str(output)]
        process = subprocess.run(command, env=environment, capture_output=True)
        if process.returncode or not output.exists():
            raise RunError(
                f"compiling the kernels ({object_name}) failed with status {process.returncode}:\n"
                + process.stderr.decode(errors="replace")
            )
        return msgspec.msgpack.decode(output.read_bytes(), type=ObjectFile)
