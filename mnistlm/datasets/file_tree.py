"""Listing the files below a directory, without hidden and system files."""

import os
from collections.abc import Iterator

from mnistlm.errors import InputError
from mnistlm.utils.file_io import InputFile
from mnistlm.utils.formatting import natural_sort_key

MAX_FILE_COUNT = 2_000_000
MAX_DEPTH = 32  # of nested directories
IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}

DirectoryId = tuple[int, int]  # (device, inode)


def is_ignored(name: str) -> bool:
    """Return whether a file or directory is hidden, or was left by a system or by Office."""
    return name.startswith((".", "~$")) or name.lower() in IGNORED_NAMES


def get_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return the key that orders the entries of one directory."""
    return natural_sort_key(name), name


def check_file_count(file_count: int, location: object) -> None:
    """Raise InputError if the directory or archive `location` has too many files."""
    if file_count > MAX_FILE_COUNT:
        raise InputError(f"{location} is over the limit of {MAX_FILE_COUNT:,} files.")


def list_files(directory: str, max_depth: int | None = None) -> list[InputFile]:
    """Return the files below `directory` in natural order, following symbolic links.

    With `max_depth`, only that many levels of subdirectories are entered.
    """
    files = []
    for file in _walk(directory, (), max_depth, frozenset()):
        files.append(file)
        check_file_count(len(files), directory)
    return files


def _walk(
    directory: str, parts: tuple[str, ...], max_depth: int | None, ancestors: frozenset[DirectoryId]
) -> Iterator[InputFile]:
    if len(parts) > MAX_DEPTH:
        raise InputError(f"{directory} is over the limit of {MAX_DEPTH} nested directories.")
    try:
        status = os.stat(directory or ".")
        with os.scandir(directory or ".") as scan:
            entries = [entry for entry in scan if not is_ignored(entry.name)]
    except OSError as error:
        raise InputError(f"Cannot read {directory}: {error.strerror}.") from error
    directory_id = (status.st_dev, status.st_ino)
    if directory_id in ancestors:  # a symbolic link cycle
        return
    prefix = "" if directory in ("", ".") else os.path.join(directory, "")
    for entry in sorted(entries, key=lambda entry: get_sort_key(entry.name)):
        entry_parts = (*parts, entry.name)
        if not entry.is_dir():
            yield InputFile(prefix + entry.name, entry_parts)
        elif max_depth is None or len(parts) < max_depth:
            yield from _walk(
                prefix + entry.name, entry_parts, max_depth, ancestors | {directory_id}
            )
