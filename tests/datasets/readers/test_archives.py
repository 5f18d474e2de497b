"""Zip and tar archives."""

import gzip
import io
import tarfile

import numpy as np
import pytest
from helpers.dataset_files import (
    assert_has_reference_samples,
    encode_png,
    encode_tar,
    encode_zip,
    load_files,
    make_image_files,
    write_files,
)
from helpers.datasets import load_training_dataset

from mnistlm import InputError
from mnistlm.utils import file_io

FILES = make_image_files("{split}/{label}/{row}.png")
TAR = encode_tar(FILES, "w")
with tarfile.open(fileobj=io.BytesIO(TAR)) as reference_archive:
    HEADER_OFFSET = reference_archive.getmembers()[70].offset


@pytest.mark.parametrize("encode", [encode_zip, encode_tar])
def test_archive_is_not_extracted_and_obeys_size_limit(tmp_path, monkeypatch, encode):
    files = make_image_files("../../{label}/{row}.png")
    path = write_files(tmp_path / "a" / "b", {"set": encode(files)}) / "set"
    assert load_training_dataset(path).description.splits == {"all": 90}
    assert [other for other in tmp_path.rglob("*") if other.is_file()] == [path]
    monkeypatch.setattr(file_io, "MAX_DECOMPRESSED_BYTES", 5000)
    with pytest.raises(InputError, match="limit"):
        load_training_dataset(path)


def test_unpacked_archive_is_exempt_from_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(file_io, "MAX_DECOMPRESSED_BYTES", sum(map(len, FILES.values())) // 2)
    assert_has_reference_samples(load_files(tmp_path, FILES | {"all.zip": encode_zip(FILES)}))


def test_npz_obeys_size_limit(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "set.npz", x=np.zeros((100, 28, 28)), y=np.zeros(100))
    monkeypatch.setattr(file_io, "MAX_DECOMPRESSED_BYTES", 100_000)
    with pytest.raises(InputError, match="limit"):
        load_training_dataset(tmp_path / "set.npz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TAR[:HEADER_OFFSET], "cut off"),
        (gzip.compress(TAR[:HEADER_OFFSET]), "cut off"),
        (TAR[: HEADER_OFFSET + 100], "damaged"),
        (TAR[:HEADER_OFFSET] + b"!" + TAR[HEADER_OFFSET + 1 :], "damaged"),
        (TAR[:HEADER_OFFSET] + bytes(512) + TAR[HEADER_OFFSET + 512 :], "damaged"),
        (encode_tar(FILES)[:-900], "archive"),
    ],
    ids=["block boundary", "gzip", "in a header", "bad checksum", "zeroed header", "xz"],
)
def test_damaged_tar_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"d\.tar.*{message}"):
        load_files(tmp_path, {"d.tar": content})


@pytest.mark.parametrize(
    ("link_type", "prefix"), [(tarfile.LNKTYPE, ""), (tarfile.SYMTYPE, "../../")]
)
def test_tar_links_are_followed(tmp_path, link_type, prefix):
    files = {f".store/{name}": content for name, content in FILES.items()}
    links = [(name, f"{prefix}.store/{name}", link_type) for name in FILES]
    assert_has_reference_samples(load_files(tmp_path, {"d.tar": encode_tar(files, "w", links)}))


def test_tar_link_to_directory_is_followed(tmp_path):
    files = make_image_files("{split}/{label}/{row}.png", test=".store")
    links = [("test", ".store", tarfile.SYMTYPE), ("train/loop", "..", tarfile.SYMTYPE)]
    assert_has_reference_samples(load_files(tmp_path, {"d.tar": encode_tar(files, "w", links)}))


def test_tar_link_is_not_followed_outside_archive(tmp_path):
    write_files(tmp_path, {"outside.png": encode_png(0)})
    links = [("train/7/a.png", str(tmp_path / "outside.png"), tarfile.SYMTYPE)]
    dataset = load_files(tmp_path / "data", {"d.tar": encode_tar(FILES, "w", links)})
    assert_has_reference_samples(dataset)
    assert "not in the archive" in dataset.description.skipped[0].reason


def test_zip_names_without_utf8_flag_are_utf8_from_unix(tmp_path):
    files = {f"{['@@@@', 'o'][row % 2]}/{row}.png": encode_png(row) for row in range(8)}
    content = encode_zip(files).replace(b"@@@@", "éé".encode())  # as `zip -r` stores them
    assert load_files(tmp_path, {"d.zip": content}).classes == ("o", "éé")
