"""IDX, CIFAR, HDF5, MATLAB and parquet files."""

import gzip
import struct

import h5py
import numpy as np
import pyarrow.parquet
import pytest
from helpers.dataset_files import (
    FLAT_IMAGES,
    IMAGES,
    LABELS,
    REVERSED_DIGITS,
    assert_has_reference_samples,
    capture_bytes,
    encode_parquet,
    encode_tar,
    load_files,
    make_split_files,
    write_files,
)
from helpers.datasets import (
    encode_idx,
    get_mnist_samples,
    load_for_mnist_model,
    load_training_dataset,
    write_idx,
)
from scipy.io import savemat

from mnistlm import InputError
from mnistlm.datasets import diagnostics, load_prediction_inputs
from mnistlm.imaging import MNIST_CONFIG

ROWS = np.arange(90)


def assert_has_samples(split, rows):
    np.testing.assert_array_equal(split.images, IMAGES[rows])
    np.testing.assert_array_equal(split.labels, LABELS[rows])


def get_label_names(path):
    dataset = load_training_dataset(path)
    return [
        dataset.classes[index]
        for index in load_for_mnist_model(path, classes=dataset.classes).labels
    ]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "train-{}-idx{}-ubyte",
        "train-{}.idx{}-ubyte",
        "train-{}-idx{}-ubyte.gz",
        "k_train_{}_idx{}_ubyte",
    ],
)
def test_idx_loads_under_common_names(tmp_path, name, compress):
    directory = tmp_path / "MNIST" / "raw"
    image_path, _ = write_idx(directory, IMAGES[:60], LABELS[:60], name, compress)
    write_idx(directory, IMAGES[60:], LABELS[60:], name.replace("train", "t10k"), compress)
    assert_has_samples(load_for_mnist_model(tmp_path), ROWS[:60])
    assert_has_samples(load_for_mnist_model(tmp_path, "test"), ROWS[60:])
    assert_has_samples(load_for_mnist_model(image_path, "test"), ROWS[:60])
    assert_has_reference_samples(load_training_dataset(image_path))


def test_compressed_copy_of_idx_is_not_loaded_twice(tmp_path):
    write_idx(tmp_path, IMAGES, LABELS)
    write_idx(tmp_path, IMAGES, LABELS, "train-{}-idx{}-ubyte.gz", compress=True)
    assert_has_samples(load_for_mnist_model(tmp_path), ROWS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"<!DOCTYPE html><html>Not found</html>", "web page"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS"),
        (lambda content: content[:5000], "cut off"),
        (lambda content: gzip.compress(content)[:2000], "cut off"),
        (lambda content: content + b"more", "longer"),
        (lambda content: b"", "empty"),
        (lambda content: encode_idx(IMAGES[:20]), "20 images and 90 labels"),
        (lambda content: content[:4] + b"\x7f\xff\xff\xff" + content[8:], "limit"),
    ],
)
def test_damaged_idx_is_named_with_cause(tmp_path, damage, message):
    path, _ = write_idx(tmp_path, IMAGES, LABELS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name}.*{message}"):
        load_for_mnist_model(tmp_path)


@pytest.mark.parametrize("classes", ["ABCDEFGHIJ", "KLMNOPQRST"])
def test_emnist_is_transposed_and_named(tmp_path, classes):
    write_idx(tmp_path, IMAGES.swapaxes(1, 2), LABELS + 1, "emnist-letters-train-{}-idx{}-ubyte")
    if classes[0] != "A":
        lines = [
            f"{label} {ord(name)} {ord(name.lower())}\n" for label, name in enumerate(classes, 1)
        ]
        (tmp_path / "emnist-letters-mapping.txt").write_text("".join(lines))
    assert_has_samples(load_for_mnist_model(tmp_path, classes=classes), ROWS)


def test_several_datasets_in_directory_are_refused(tmp_path):
    for subset in ("digits", "letters"):
        write_idx(tmp_path, IMAGES, LABELS, f"emnist-{subset}-train-{{}}-idx{{}}-ubyte")
    with pytest.raises(InputError, match=r"several sets: emnist-digits.*, emnist-letters"):
        load_for_mnist_model(tmp_path)


def test_qmnist_labels_come_from_first_column(tmp_path):
    records = np.column_stack([LABELS, np.full((90, 7), 4000)]).astype(np.int32)
    write_idx(tmp_path, IMAGES, records, "qmnist-train-{}-idx{}-int")
    assert_has_samples(load_for_mnist_model(tmp_path), ROWS)


CIFAR_IMAGES = np.random.default_rng(0).integers(0, 256, (90, 3, 32, 32), np.uint8)


def encode_cifar(rows, *label_columns):
    records = np.column_stack([*label_columns, CIFAR_IMAGES.reshape(90, -1)])
    return records[rows].astype(np.uint8).tobytes()


def test_cifar10_batches_use_class_names(tmp_path):
    names = ("data_batch_1.bin", "data_batch_2.bin", "test_batch.bin")
    files = {
        name: encode_cifar(rows, LABELS % 2)
        for name, rows in zip(names, np.split(ROWS, 3), strict=True)
    }
    files["batches.meta.txt"] = b"dog\ncat\n"
    dataset = load_files(tmp_path, {"c.tar": encode_tar(files, "w")}, size=(32, 32))
    assert (dataset.classes, dataset.declared_classes) == (("cat", "dog"), ("dog", "cat"))
    np.testing.assert_array_equal(dataset.train.labels, 1 - LABELS[:60] % 2)
    np.testing.assert_array_equal(dataset.train.images, np.moveaxis(CIFAR_IMAGES[:60], 1, 3))


def test_cifar100_label_column_is_validated(tmp_path):
    write_files(
        tmp_path,
        make_split_files("{split}.bin", lambda rows: encode_cifar(rows, LABELS % 2, LABELS)),
    )
    assert len(load_training_dataset(tmp_path).classes) == 10
    assert len(load_training_dataset(tmp_path, label_column="fine_label").classes) == 10
    assert len(load_training_dataset(tmp_path, label_column="coarse").classes) == 2
    for data in (tmp_path, tmp_path / "test.bin"):
        with pytest.raises(InputError, match="column 'nonsense'"):
            load_training_dataset(data, label_column="nonsense")


@pytest.mark.parametrize("user_block_bytes", [0, 512, 4096])
def test_hdf5_enum_gives_class_names(tmp_path, user_block_bytes):
    with h5py.File(tmp_path / "d.h5", "w", userblock_size=user_block_bytes) as file:
        file["x"] = IMAGES
        file.create_dataset("y", data=LABELS % 2 * 5, dtype=h5py.enum_dtype({"odd": 5, "even": 0}))
    assert get_label_names(tmp_path / "d.h5") == [("even", "odd")[label % 2] for label in LABELS]
    assert load_training_dataset(tmp_path).declared_classes == ("even", "odd")


def add_matlab_variable(file, name, values, matlab_class):
    """Store `values` as MATLAB 7.3 does: with reversed axes, and characters as UTF-16."""
    dataset = file.create_dataset(name, data=values.T)
    dataset.attrs["MATLAB_class"] = np.bytes_(matlab_class)
    return dataset


def encode_characters(texts):
    return np.array([list(map(ord, text)) for text in texts], np.uint16)


@pytest.mark.parametrize("form", ["column", "row", "matrix", "cell"])
def test_matlab73_character_labels_give_names(tmp_path, form):
    classes = ("a", "b", "c") if form in ("column", "row") else ("ant", "be", "ça")
    names = [classes[label % 3] for label in LABELS]
    with h5py.File(tmp_path / "d.mat", "w", userblock_size=512) as file:
        add_matlab_variable(file, "images", IMAGES.transpose(1, 2, 0), "uint8")
        if form == "cell":
            cells = [
                add_matlab_variable(file, f"#refs#/{row}", encode_characters([name]), "char").ref
                for row, name in enumerate(names)
            ]
            add_matlab_variable(file, "labels", np.array([cells], h5py.ref_dtype), "cell")
        else:
            texts = (
                ["".join(names)]
                if form == "row"
                else [name.ljust(len(classes[0])) for name in names]
            )
            add_matlab_variable(file, "labels", encode_characters(texts), "char")
    assert get_label_names(tmp_path / "d.mat") == names


def test_matlab_matrices_with_image_columns_are_one_class_each(tmp_path):
    images, labels = get_mnist_samples(1500)
    # 100 is a square too, so only the values show which axis holds the pixels.
    matrices = {
        f"train{digit}": images[labels == digit][:100].reshape(100, -1).T for digit in (0, 1)
    }
    savemat(tmp_path / "d.mat", matrices)
    dataset = load_training_dataset(tmp_path / "d.mat")
    assert dataset.description.class_counts == {"train": [100, 100]}
    assert dataset.description.size == (28, 28)


def test_flattened_matlab_images_suggest_transpose(tmp_path):
    savemat(tmp_path / "d.mat", {"fea": IMAGES.swapaxes(1, 2).reshape(90, -1), "gnd": LABELS})
    assert diagnostics.PossiblyColumnMajor() in load_training_dataset(tmp_path).diagnostics
    assert_has_samples(load_for_mnist_model(tmp_path, transpose=True), ROWS)


def test_matlab_categorical_labels_are_refused(tmp_path):
    def encode_element(data_type, payload):
        return struct.pack("<II", data_type, len(payload)) + payload + bytes(-len(payload) % 8)

    int8, uint32, matrix, opaque_class = 1, 6, 14, 17
    object_ids = capture_bytes(savemat, {"ids": np.ones((6, 1), np.uint32)})[128:]
    variable = encode_element(uint32, struct.pack("<II", opaque_class, 0))
    variable += b"".join(
        encode_element(int8, text) for text in (b"YTrain", b"MCOS", b"categorical")
    )
    content = capture_bytes(savemat, {"XTrain": IMAGES}) + encode_element(
        matrix, variable + object_ids
    )
    with pytest.raises(InputError, match=r"YTrain is a categorical object.*double\(YTrain\)"):
        load_files(tmp_path, {"d.mat": content})


def test_parquet_declares_class_label_order(tmp_path):
    dataset = load_files(tmp_path, {"d.parquet": encode_parquet(ROWS[:8])})
    assert dataset.declared_classes == REVERSED_DIGITS
    assert dataset.classes == ("0", "1", "2", "4", "7", "9")


@pytest.mark.parametrize("has_names", [False, True])
def test_parquet_rows_labeled_minus_one_are_unlabeled(tmp_path, has_names):
    labels = np.where(ROWS < 10, -1, 9 - LABELS if has_names else LABELS)
    write_files(
        tmp_path, {"d.parquet": encode_parquet(ROWS, None if has_names else {}, label=labels)}
    )
    assert_has_samples(load_for_mnist_model(tmp_path), ROWS[10:])
    assert load_training_dataset(tmp_path).diagnostics[0].count == 10
    assert len(load_prediction_inputs(tmp_path / "d.parquet", MNIST_CONFIG).images) == 90


def test_parquet_binary_labels_keep_minus_one(tmp_path):
    content = encode_parquet(ROWS, {}, label=LABELS % 2 * 2 - 1)
    assert set(load_files(tmp_path, {"d.parquet": content}).classes) == {"-1", "1"}


@pytest.mark.parametrize(
    "columns",
    [
        {"embedding": np.ones((90, 64)).tolist()},
        {"bbox": [[0, 0, 9, 9]] * 90},
        {"mask": [{"bytes": b"-"}] * 90},
        {"writer": LABELS % 3},
    ],
)
def test_parquet_ignores_other_columns(tmp_path, columns):
    write_files(tmp_path, {"d.parquet": encode_parquet(ROWS, **columns)})
    assert_has_samples(load_for_mnist_model(tmp_path), ROWS)


def test_parquet_with_column_per_pixel_loads(tmp_path):
    columns = {f"pixel{index}": FLAT_IMAGES[:, index] for index in range(784)}
    pyarrow.parquet.write_table(pyarrow.table(columns | {"class": LABELS}), tmp_path / "d.parquet")
    assert_has_samples(load_for_mnist_model(tmp_path), ROWS)


def test_parquet_with_label_lists_is_refused(tmp_path):
    with pytest.raises(InputError, match="Multi-label"):
        load_files(tmp_path, {"d.parquet": encode_parquet(ROWS, {}, label=[[1, 2]] * 90)})
