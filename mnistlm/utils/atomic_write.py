"""Atomic file replacement, and checks that an output does not overwrite an unrelated file."""

import os
import re
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from mnistlm.errors import InputError
from mnistlm.utils.paths import is_path

SIGNATURE_SEARCH_BYTES = 1 << 16  # at each end of a file
MAX_TEMPORARY_STEM_LENGTH = 100  # characters of the target's name in its temporary file's name
DEFAULT_FILE_MODE = 0o666  # before the umask


class OutputFormat(Struct, frozen=True):
    """A file format that mnistlm writes. An output may replace only a file of its own format.

    Attributes:
        description: The format's name in error messages, with its article.
        signature: A regular expression that matches near the start or end of every such file.
        suffix: The required file name suffix, or "" if any is allowed.
    """

    description: str
    signature: bytes
    suffix: str = ""

    def matches_file(self, path: Path) -> bool:
        """Return whether the file at `path` has this format's signature, or is empty."""
        with path.open("rb") as file:
            head = file.read(SIGNATURE_SEARCH_BYTES)
            file.seek(max(path.stat().st_size - SIGNATURE_SEARCH_BYTES, len(head)))
            tail = file.read()
        return not head or re.search(self.signature, head + tail, re.DOTALL) is not None


MODEL_FORMAT = OutputFormat("a mnistlm model", rb'^.{8}\{.*"mnistlm":')
PREDICTIONS_FORMAT = OutputFormat(
    "results from mnistlm predict", rb"^source,label,problem,|^ImageId,Label\n"
)
CURVATURE_FORMAT = OutputFormat("curvature from mnistlm hessian", rb"\.saliency\.npy")
PNG_FORMAT = OutputFormat("a PNG image from mnistlm", rb"Software\0mnistlm", ".png")
REPORT_FORMAT = OutputFormat("a mnistlm report", rb"mnistlm</title>")
ONNX_FORMAT = OutputFormat("an ONNX file from mnistlm", rb"^\x08.\x12\x07mnistlm", ".onnx")
# The file identifier, and the name of a metadata entry as a flatbuffer string.
TFLITE_FORMAT = OutputFormat(
    "a TFLite file from mnistlm", rb"^.{4}TFL3.*\x07\0\0\0mnistlm\0", ".tflite"
)
C_SIGNATURE = "/* Written by mnistlm export. */"
C_SOURCE_FORMAT = OutputFormat(
    "a C file from mnistlm", b"^" + re.escape(C_SIGNATURE.encode()), ".c"
)
C_HEADER_FORMAT = OutputFormat("a C header from mnistlm", C_SOURCE_FORMAT.signature, ".h")


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file, sync it, and rename it over `path`.

    A symbolic link is followed, and an existing file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    stem = target.name[:MAX_TEMPORARY_STEM_LENGTH]
    temporary_path = target.with_name(f".{stem}.{secrets.token_hex(4)}.partial")
    try:
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None

        def open_with_mode(name: str, flags: int) -> int:
            return os.open(name, flags, mode or DEFAULT_FILE_MODE)

        with open(temporary_path, "xb", opener=open_with_mode) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            temporary_path.chmod(mode)  # restores any bits that the umask cleared
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def check_writable(path: Path, output_format: OutputFormat, inputs: Iterable[object] = ()) -> None:
    """Raise InputError unless `path` is a safe output file. Call it before computing the output.

    An existing file must have `output_format`, and must not be one of `inputs`. Items of `inputs`
    that are not paths are ignored.
    """
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if path.exists():
        input_paths = [Path(item) for item in inputs if is_path(item)]
        check_replaceable(path, output_format, input_paths)
    if path.suffix == ".safetensors" and output_format != MODEL_FORMAT:
        raise InputError(f"cannot write {path}: the suffix .safetensors is reserved for models")
    if output_format.suffix and path.suffix.lower() != output_format.suffix:
        raise InputError(
            f"cannot write {path}: the name of {output_format.description} must end in "
            f"{output_format.suffix}"
        )
    directory = Path(os.path.realpath(path)).parent
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"cannot write {path}: {path.parent} is not a writable directory")


def check_replaceable(path: Path, output_format: OutputFormat, inputs: list[Path]) -> None:
    """Raise InputError if the existing file `path` is one of `inputs` or has another format."""
    if not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    for input_path in filter(Path.exists, inputs):
        # A PNG file inside an input directory is read as one of its images.
        is_inside_input = path.resolve().is_relative_to(input_path.resolve())
        if path.samefile(input_path) or (output_format == PNG_FORMAT and is_inside_input):
            raise InputError(f"cannot write {path}: it is also an input")
    if not output_format.matches_file(path):
        raise InputError(
            f"cannot write {path}: it exists, and is not {output_format.description}. Choose "
            "another name, or delete it first."
        )
