"""The same 90 digits, encoded as the files of many dataset layouts.

A layout is a dict from relative path to content, as str or bytes.
"""

import functools
import io
import json
import tarfile
import zipfile

import h5py
import numpy as np
import openpyxl
import pyarrow.parquet
from helpers.datasets import get_mnist_samples, load_training_dataset
from PIL import Image

IMAGES, LABELS = get_mnist_samples(90)
FLAT_IMAGES = IMAGES.reshape(90, -1)
SPLIT_ROWS = {"train": np.arange(60), "test": np.arange(60, 90)}
SAMPLES = [
    {"split": split, "row": row, "label": LABELS[row]}
    for split, rows in SPLIT_ROWS.items()
    for row in rows
]
REVERSED_DIGITS = tuple("9876543210")


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def load_files(directory, files, **options):
    """Write the layout `files` to `directory`, and load that."""
    return load_training_dataset(write_files(directory, files), **options)


def capture_bytes(save, *arguments, **keywords):
    """Return what `save` writes to the file object that it gets as its first argument."""
    buffer = io.BytesIO()
    save(buffer, *arguments, **keywords)
    return buffer.getvalue()


def encode_image(pixels):
    return capture_bytes(Image.fromarray(pixels).save, "png")


@functools.cache
def encode_png(row):
    return encode_image(IMAGES[row])


def make_image_files(pattern, only=None, **split_names):
    """Return a PNG for each sample, or for those of the split `only`, named by `pattern`."""
    files = {}
    for sample in SAMPLES:
        if only in (None, sample["split"]):
            fields = sample | {"split": split_names.get(sample["split"], sample["split"])}
            files[pattern.format(**fields)] = encode_png(sample["row"])
    return files


def make_split_files(pattern, encode):
    """Return a file for each split, with the content `encode(rows)`."""
    return {
        pattern.format(split=split, count=len(rows)): encode(rows)
        for split, rows in SPLIT_ROWS.items()
    }


def format_manifest(pattern, header="file,label\n", only=None):
    samples = [sample for sample in SAMPLES if only in (None, sample["split"])]
    return header + "".join(pattern.format(**sample) + "\n" for sample in samples)


def format_csv(*columns):
    return "".join(",".join(map(str, row)) + "\n" for row in np.column_stack(columns))


def format_pixel_csv(rows):
    return format_csv(LABELS[rows], FLAT_IMAGES[rows])


def encode_npy(array):
    return capture_bytes(np.save, array)


def encode_xlsx(csv_text):
    workbook = openpyxl.Workbook()
    for line in csv_text.splitlines():
        workbook.active.append([int(x) if x.isdecimal() else x for x in line.split(",")])
    return capture_bytes(workbook.save)


def encode_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def encode_tar(files, mode="w:xz", links=()):
    """Return a tar of `files`, and of `links`, which are (name, target, tarfile type)."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for name, target, link_type in links:
            member = tarfile.TarInfo(name)
            member.linkname = target
            member.type = link_type
            archive.addfile(member)
    return buffer.getvalue()


def encode_hdf5(arrays):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.update(arrays)
    return buffer.getvalue()


def encode_parquet(rows, features=None, **columns):
    """Return a Hugging Face file whose ClassLabel names are the digits in reverse order."""
    if "pixels" not in columns:
        columns["image"] = [{"bytes": encode_png(row), "path": None} for row in rows]
    columns.setdefault("label", 9 - LABELS[rows])
    if features is None:
        features = {"label": {"names": REVERSED_DIGITS, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), buffer)
    return buffer.getvalue()


def list_samples(split, classes):
    """Return (class name, pixel bytes) for each sample, in an order that ignores the files'."""
    pairs = zip(split.labels, split.images, strict=True)
    return sorted((classes[label], image.tobytes()) for label, image in pairs)


def assert_has_reference_samples(dataset):
    """Assert that `dataset` is the 60 training and 30 test digits, with their labels."""
    assert list(dataset.description.splits.values()) == [60, 30]
    for split, rows in zip((dataset.train, dataset.test), SPLIT_ROWS.values(), strict=True):
        expected = sorted((str(LABELS[row]), IMAGES[row].tobytes()) for row in rows)
        assert list_samples(split, dataset.classes) == expected
