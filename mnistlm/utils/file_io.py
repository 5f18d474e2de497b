"""Reading input files, on disk or in an archive, with errors that name the file and the cause."""

import gzip
import io
import lzma
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mnistlm.errors import InputError
from mnistlm.utils.paths import PathLike

MAX_DECOMPRESSED_BYTES = 4 << 30
HEADER_BYTES = 1024  # enough for any format's signature
READ_CHUNK_BYTES = 1 << 20
GZIP_SIGNATURE = b"\x1f\x8b"
UTF8_BOM = b"\xef\xbb\xbf"
GIT_LFS_PREFIX = b"version https://git-lfs"
WEB_PAGE_PREFIX = re.compile(
    rb"<!doctype html|<html|<head|<\?xml.*(<error|html)|40\d:? [a-z]", re.DOTALL
)
DECOMPRESSION_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, lzma.LZMAError)

BinaryStream = Any  # a seekable binary file object


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file on disk, or a member of an archive.

    Attributes:
        path: The path for messages. A member's path is appended to its archive's.
        parts: The path components, relative to the directory or archive that the user named.
        content: A member's bytes, or a function that opens them. None for a file on disk.
        archive: All members of the same archive, by `parts`. None for a file on disk.
    """

    path: str
    parts: tuple[str, ...]
    content: bytes | Callable[[], BinaryStream] | None = None
    archive: Mapping[tuple[str, ...], "InputFile"] | None = field(
        default=None, compare=False, repr=False
    )

    @classmethod
    def from_path(cls, path: PathLike) -> "InputFile":
        """Return the file on disk at `path`."""
        return cls(os.fspath(path), (os.path.basename(path),))

    @property
    def name(self) -> str:
        """The last path component."""
        return self.parts[-1]

    def __str__(self) -> str:
        return self.path

    def find_sibling(self, name: str) -> "InputFile | None":
        """Return the file `name` in the same directory, or None if it does not exist."""
        parts = (*self.parts[:-1], name)
        if self.archive is not None:
            return self.archive.get(parts)
        path = os.path.join(os.path.dirname(self.path), name)
        return InputFile(path, parts) if os.path.isfile(path) else None

    def open(self) -> BinaryStream:
        """Open the stored bytes, without gzip decompression."""
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        if self.content:
            return self.content()
        if stat.S_ISFIFO(os.stat(self.path).st_mode):  # readers open a file more than once
            raise InputError(f"{self} is a pipe. Save the data to a file.")
        return open(self.path, "rb")


@contextmanager
def open_decompressed(file: InputFile) -> Iterator[BinaryStream]:
    """Open `file`, decompressing it if it has the gzip signature. I/O errors become InputError."""
    try:
        with file.open() as stream:
            is_gzip = stream.read(len(GZIP_SIGNATURE)) == GZIP_SIGNATURE
            stream.seek(0)
            yield gzip.GzipFile(fileobj=stream) if is_gzip else stream
    except DECOMPRESSION_ERRORS as error:
        raise InputError(f"{file} is cut off or damaged ({error}). Fetch it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from error


@contextmanager
def translate_parser_errors(file: InputFile, format_name: str) -> Iterator[None]:
    """Re-raise any exception as an InputError that names `file` and `format_name`.

    Third-party parsers raise arbitrary exception types for a corrupt file.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"Cannot read {file} as {format_name}: {cause.rstrip('.')}.") from error


def read_header(file: InputFile) -> bytes:
    """Return the first HEADER_BYTES decompressed bytes of `file`.

    Raises InputError for the results of a failed download: an empty file, a Git LFS pointer or a
    web page.
    """
    with open_decompressed(file) as stream:
        header = stream.read(HEADER_BYTES)
    if not header:
        raise InputError(f"{file} is empty.")
    text = header.removeprefix(UTF8_BOM).lstrip().lower()
    if text.startswith(GIT_LFS_PREFIX):
        raise InputError(f"{file} is a Git LFS pointer, not the data. Run 'git lfs pull'.")
    if WEB_PAGE_PREFIX.match(text):
        raise InputError(f"{file} is a web page, not the data: the download failed.")
    return header


def read_decompressed(file: InputFile) -> bytes:
    """Return the decompressed content of `file`, which is limited to MAX_DECOMPRESSED_BYTES."""
    buffer = io.BytesIO()
    with open_decompressed(file) as stream:
        while chunk := stream.read(READ_CHUNK_BYTES):
            buffer.write(chunk)
            check_decompressed_size(buffer.tell(), file)
    return buffer.getvalue()


def check_decompressed_size(byte_count: int, file: InputFile) -> None:
    """Raise InputError if `byte_count`, the actual or declared size of `file`, is too large."""
    if byte_count > MAX_DECOMPRESSED_BYTES:
        limit_gib = MAX_DECOMPRESSED_BYTES / 2**30
        raise InputError(f"{file} unpacks to more than the limit of {limit_gib:g} GiB.")
