"""Zip and tar archives as lists of files. Members are read in memory; nothing is extracted."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import posixpath
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec import Struct

from mnistlm.datasets.file_tree import check_file_count, get_sort_key, is_ignored
from mnistlm.errors import InputError
from mnistlm.utils.file_io import (
    BinaryStream,
    InputFile,
    check_decompressed_size,
    read_decompressed,
    read_header,
    translate_parser_errors,
)
from mnistlm.utils.progress import track_progress

ZIP_SIGNATURE = b"PK\x03\x04"
XZ_SIGNATURE = b"\xfd7zXZ"
BZIP2_SIGNATURE = b"BZh"
TAR_MAGIC_SLICE = slice(257, 262)
MAX_TAR_PADDING_BYTES = 1 << 20  # tar pads to a whole record, by default of 10 KiB
DECOMPRESSORS: dict[bytes, Callable[[BinaryStream], BinaryStream]] = {
    XZ_SIGNATURE: lzma.LZMAFile,
    BZIP2_SIGNATURE: bz2.BZ2File,
    b"\x1f\x8b": lambda stream: gzip.GzipFile(fileobj=stream),
}
SUFFIXES = (".zip", ".tar", ".tgz", ".txz", ".tbz2", ".tar.gz", ".xz", ".bz2")
BUFFER_BYTES = 1 << 20
ZIP_UTF8_FLAG = 0x800  # general-purpose bit 11
ZIP_MSDOS_HOST = 0
MAX_LINK_CHAIN_LENGTH = 8

Parts = tuple[str, ...]
Content = bytes | Callable[[], BinaryStream]


class _Link(Struct, frozen=True):
    """A hard or symbolic link to `target`, a path relative to the archive's root."""

    target: str


Member = tuple[str, Content | _Link]


def is_archive_header(header: bytes) -> bool:
    """Return whether `header`, which is past any gzip layer, starts an archive."""
    is_tar = header[TAR_MAGIC_SLICE] == b"ustar"
    return is_tar or header.startswith((ZIP_SIGNATURE, XZ_SIGNATURE, BZIP2_SIGNATURE))


def has_archive_suffix(name: str) -> bool:
    """Return whether `name` is that of a zip, tar, xz or bzip2 file."""
    return name.lower().endswith(SUFFIXES)


def list_members(file: InputFile, prefix: Parts, max_count: int | None = None) -> list[InputFile]:
    """Return an archive's files in natural order, as if it were the directory `prefix`.

    With `max_count`, only the first members are read, and the rest is not validated.
    """
    is_zip = read_header(file).startswith(ZIP_SIGNATURE)
    with translate_parser_errors(file, "an archive"):
        members = _iterate_zip(file, max_count) if is_zip else _iterate_tar(file)
        contents = _resolve_links(itertools.islice(members, max_count), file)
    # Most path components recur, so each is ranked and tested only once.
    names = sorted({*prefix, *itertools.chain.from_iterable(contents)}, key=get_sort_key)
    ranks = {name: rank for rank, name in enumerate(names)}
    ignored_names = set(filter(is_ignored, ranks))
    files: dict[Parts, InputFile] = {}
    for inner_parts, content in contents.items():
        if inner_parts and ignored_names.isdisjoint(inner_parts):
            parts = (*prefix, *inner_parts)
            path = os.sep.join((file.path, *inner_parts))
            files[parts] = InputFile(path, parts, content, files)
    return [files[parts] for parts in sorted(files, key=lambda key: [ranks[name] for name in key])]


def _split_member_name(name: str) -> Parts:
    return tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _resolve_links(members: Iterable[Member], file: InputFile) -> dict[Parts, Content]:
    """Return the content at each path. Links are followed only within the archive."""
    contents: dict[Parts, Content] = {}
    links: dict[Parts, _Link] = {}
    for name, content in members:
        if isinstance(content, _Link):
            links[_split_member_name(name)] = content
        else:
            contents[_split_member_name(name)] = content
    for _ in range(MAX_LINK_CHAIN_LENGTH if links else 0):
        directories = {parts[:depth] for parts in contents for depth in range(1, len(parts))}
        for parts, link in list(links.items()):
            target = tuple(link.target.split("/"))
            if target in contents:
                contents[parts] = contents[target]
                del links[parts]
            elif target in directories:
                contents |= _copy_directory(contents, target, parts)
                check_file_count(len(contents), file)
                del links[parts]
    for parts, link in links.items():
        contents[parts] = partial(_open_dangling_link, os.sep.join((file.path, *parts)), link)
    return contents


def _copy_directory(
    contents: dict[Parts, Content], source: Parts, destination: Parts
) -> dict[Parts, Content]:
    if destination[: len(source)] == source:  # a link to its own ancestor
        return {}
    return {
        (*destination, *parts[len(source) :]): content
        for parts, content in contents.items()
        if parts[: len(source)] == source
    }


def _open_dangling_link(path: str, link: _Link) -> BinaryStream:
    raise InputError(f"{path} is a link to {link.target}, which is not in the archive.")


def _make_symbolic_link(name: str, target: str) -> _Link:
    return _Link(posixpath.normpath(posixpath.join(posixpath.dirname(name), target)))


def _iterate_zip(file: InputFile, max_count: int | None) -> Iterator[Member]:
    """Yield members that are decompressed on demand, and never past their declared size."""
    is_on_disk = file.content is None and zipfile.is_zipfile(file.path)
    archive = zipfile.ZipFile(file.path if is_on_disk else io.BytesIO(read_decompressed(file)))
    members = [member for member in archive.infolist() if not member.is_dir()][:max_count]
    check_file_count(len(members), file)
    check_decompressed_size(sum(member.file_size for member in members), file)
    for member in members:
        name = _get_zip_member_name(member)
        if stat.S_ISLNK(member.external_attr >> 16):
            yield name, _make_symbolic_link(name, os.fsdecode(archive.read(member)))
        else:
            yield name, partial(_open_zip_member, file, archive, member)


def _get_zip_member_name(member: zipfile.ZipInfo) -> str:
    """Without the UTF-8 flag, zipfile assumes cp437, but Unix tools store the name's own bytes."""
    if member.flag_bits & ZIP_UTF8_FLAG or member.create_system == ZIP_MSDOS_HOST:
        return member.filename
    return member.orig_filename.encode("cp437").decode(errors="surrogateescape")


def _open_zip_member(
    file: InputFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> BinaryStream:
    with translate_parser_errors(file, "an archive"):  # it may be encrypted
        return archive.open(member)


def _iterate_tar(file: InputFile) -> Iterator[Member]:
    """Yield members with their bytes, since a compressed tar cannot be read out of order."""
    with file.open() as stored:
        stream = _open_decompressor(stored)
        is_tar = stream.read(TAR_MAGIC_SLICE.stop)[TAR_MAGIC_SLICE] == b"ustar"
        stream.seek(0)
        name = os.path.splitext(file.name)[0]
        is_named_tar = file.name.lower().endswith(".tar") or name.lower().endswith(".tar")
        if is_tar or is_named_tar:
            yield from _iterate_tar_members(stream, file)
        elif stream is stored:
            raise InputError(f"{file} is not a zip or tar archive. Fetch it again.")
        else:  # a single compressed file, such as digits.csv.xz
            yield name, read_decompressed(InputFile(file.path, (), lambda: stream))


def _open_decompressor(stored: BinaryStream) -> BinaryStream:
    header = stored.read(len(XZ_SIGNATURE))
    stored.seek(0)
    for signature, decompressor in DECOMPRESSORS.items():
        if header.startswith(signature):
            return io.BufferedReader(decompressor(stored), BUFFER_BYTES)
    return stored


def _iterate_tar_members(stream: BinaryStream, file: InputFile) -> Iterator[Member]:
    byte_count = 0
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for index, member in enumerate(track_progress(archive, "Unpacking files")):
            byte_count += member.size
            check_file_count(index, file)
            check_decompressed_size(byte_count, file)
            if member.islnk():
                yield member.name, _Link("/".join(_split_member_name(member.linkname)))
            elif member.issym():
                yield member.name, _make_symbolic_link(member.name, member.linkname)
            elif member.issparse():
                yield member.name, archive.extractfile(member).read()  # type: ignore[union-attr]
            elif member.isreg():
                stream.seek(member.offset_data)
                yield member.name, stream.read(member.size)
        _validate_tar_end(stream, archive.offset, file)


def _validate_tar_end(stream: BinaryStream, end_offset: int, file: InputFile) -> None:
    """Require zero blocks from `end_offset` on, since tarfile ends silently at any bad header.

    Reading to the end also makes a decompressor verify its checksum.
    """
    stream.seek(end_offset)
    while block := stream.read(BUFFER_BYTES):
        check_decompressed_size(stream.tell(), file)
        if block.strip(b"\0"):
            raise InputError(
                f"{file} is damaged: it has no valid tar header at byte {end_offset:,}. "
                "Fetch it again."
            )
    if stream.tell() < end_offset + tarfile.BLOCKSIZE:
        raise InputError(f"{file} is cut off: it has no end-of-archive marker. Fetch it again.")
    if stream.tell() > end_offset + 2 * tarfile.BLOCKSIZE + MAX_TAR_PADDING_BYTES:
        raise InputError(
            f"{file} holds only zeros from byte {end_offset:,} on, as an unfinished download "
            "does. Fetch it again."
        )
