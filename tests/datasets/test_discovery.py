"""Finding the splits and labels in directories, manifests and files of arrays."""

import gzip
import os
import pickle

import numpy as np
import pytest
from helpers.dataset_files import (
    FLAT_IMAGES,
    IMAGES,
    LABELS,
    SAMPLES,
    SPLIT_ROWS,
    assert_has_reference_samples,
    capture_bytes,
    encode_hdf5,
    encode_npy,
    encode_parquet,
    encode_png,
    encode_tar,
    encode_xlsx,
    encode_zip,
    format_csv,
    format_manifest,
    format_pixel_csv,
    load_files,
    make_image_files,
    make_split_files,
    write_files,
)
from helpers.datasets import (
    DIGITS,
    get_mnist_samples,
    load_for_mnist_model,
    load_training_dataset,
    write_class_directories,
)
from scipy.io import savemat

from mnistlm import InputError
from mnistlm.datasets import diagnostics


def select_class(digit, rows):
    return FLAT_IMAGES[rows][LABELS[rows] == digit]


def encode_svhn(rows):
    images = IMAGES[rows, ..., None].repeat(3, axis=3).transpose(1, 2, 3, 0)
    return capture_bytes(savemat, {"X": images, "y": LABELS[rows]})


def make_per_class_manifests():
    files = make_image_files("{split}/{label:05}/{row}.png")
    for sample in SAMPLES:
        name = "{split}/{label:05}/GT-{label:05}.csv".format(**sample)
        files.setdefault(name, "Filename;Width;Height;ClassId\n")
        files[name] += "{row}.png;28;28;{label}\n".format(**sample)
    return files


def make_tiny_imagenet_files():
    files = make_image_files("train/{label}/images/{row}.png", only="train")
    for sample in SAMPLES[:60]:
        name = "train/{label}/{label}_boxes.txt".format(**sample)
        files[name] = files.get(name, "") + "{row}.png\t0\t1\t27\t26\n".format(**sample)
    annotations = format_manifest("{row}.png\t{label}\t0\t1\t27\t26", "", only="test")
    return (
        files
        | make_image_files("val/images/{row}.png", "test")
        | {"val/val_annotations.txt": annotations}
    )


CLASS_DIRECTORIES = "{split}/{label}/{row}.png"
MANIFEST = "{split}/{row}.png,{label}"
LAYOUTS = {
    "class directories": lambda: make_image_files(CLASS_DIRECTORIES),
    "splits within classes": lambda: make_image_files("{label}/{split}/{row}.png"),
    "doubled directories": lambda: make_image_files(
        "a/{split}/{split}/{label}/{row}.png", train="trainingSet", test="testSet"
    ),
    "a directory within each class": lambda: make_image_files("{split}/{label}/images/{row}.png"),
    "a directory for each writer": lambda: (
        make_image_files("{split}/anna/{label}/{row}.png") | {"train/ben/7/x.txt": "-"}
    ),
    "only the test directory is named": lambda: make_image_files(CLASS_DIRECTORIES, train="data"),
    "images without a suffix": lambda: make_image_files("{split}/{label}/{row}"),
    "years in split names": lambda: make_image_files("{split}2017/{label}_{row}.png"),
    "label first in names": lambda: make_image_files("{split}/{label}_{row}.png"),
    "label last in names": lambda: make_image_files("{split}/id_{row}_label_{label}.png"),
    "ids without a suffix": lambda: (
        make_image_files("{split}/{row}.png")
        | make_split_files(
            "{split}.csv", lambda rows: "id,label\n" + format_csv(rows, LABELS[rows])
        )
    ),
    "one manifest over split directories": lambda: (
        make_image_files("{split}/{row}.png")
        | {
            "labels.csv": format_manifest(
                MANIFEST, "Made by a scanner\nDate,today,at noon\nfile,label\n"
            )
        }
    ),
    "a column of splits": lambda: (
        make_image_files("img/{row}.png")
        | {
            "index.csv": format_manifest(
                "C:\\scans\\img\\{row}.png;{split};{label}", "path;split;digit\n"
            )
        }
    ),
    "a cell of several lines": lambda: (
        make_image_files("{split}/{row}.png")
        | {"labels.csv": format_manifest(MANIFEST + ',"one,\ntwo"', "file,label,note\n")}
    ),
    "some suffixes omitted": lambda: (
        make_image_files("{split}/{row}.png")
        | {"labels.csv": format_manifest(MANIFEST).replace(".png", "", 2)}
    ),
    "a spreadsheet without leading zeros": lambda: (
        make_image_files("{split}/{row:04}.png")
        | {"labels.xlsx": encode_xlsx(format_manifest("{row},{label}", "id,label\n"))}
    ),
    "a manifest in two formats": lambda: (
        make_image_files("{split}/{row}.png")
        | {
            "labels.csv": format_manifest(MANIFEST),
            "labels.xlsx": encode_xlsx(format_manifest(MANIFEST)),
        }
    ),
    "json lines": lambda: (
        make_image_files("{split}/{row}.png")
        | {
            f"{split}/metadata.jsonl": format_manifest(
                '{{"file_name": "{row}.png", "label": {label}}}', "", split
            )
            for split in SPLIT_ROWS
        }
    ),
    "a zipped manifest": lambda: (
        make_image_files("{split}/{row}.png")
        | {"labels.csv.zip": encode_zip({"labels.csv": format_manifest(MANIFEST)})}
    ),
    "class directories and a validation manifest": lambda: (
        make_image_files(CLASS_DIRECTORIES, "train")
        | make_image_files("val/v{row}.png", "test")
        | {"val_labels.csv": format_manifest("v{row},{label}", "ImageId,Class\n", "test")}
    ),
    "a manifest in each class directory": make_per_class_manifests,
    "tiny imagenet": make_tiny_imagenet_files,
    "split lists over class directories": lambda: (
        make_image_files("images/{label}/a{row}.png")
        | {
            f"meta/{split}.txt": format_manifest("{label}/a{row}", "", split)
            for split in SPLIT_ROWS
        }
    ),
    "split lists and a label list": lambda: (
        make_image_files("images/{row}.png")
        | {f"{split}.txt": format_manifest("{row}.png", "", split) for split in SPLIT_ROWS}
        | {"labels.csv": format_manifest("{row}.png,{label}")}
    ),
    "counts in names": lambda: make_split_files("mnist_{split}_{count}.csv", format_pixel_csv),
    "separate label tables": lambda: (
        make_split_files(
            "csv{split}Images {count}x784.csv", lambda rows: format_csv(FLAT_IMAGES[rows])
        )
        | make_split_files("csv{split}Label {count}x1.csv", lambda rows: format_csv(LABELS[rows]))
    ),
    "separate label tables with an index": lambda: (
        make_split_files("x_{split}.csv", lambda rows: format_csv(FLAT_IMAGES[rows]))
        | make_split_files("y_{split}.csv", lambda rows: ",0\n" + format_csv(rows, LABELS[rows]))
    ),
    "a wrapped copy of each table": lambda: (
        make_split_files("d_{split}.csv", format_pixel_csv)
        | make_split_files("d_{split}/d_{split}.csv", format_pixel_csv)
    ),
    "tra and tes": lambda: {
        f"d.{split[:3]}": format_csv(FLAT_IMAGES[rows], LABELS[rows])
        for split, rows in SPLIT_ROWS.items()
    },
    "npy pairs": lambda: (
        make_split_files("{split}X.npy", lambda rows: encode_npy(IMAGES[rows]))
        | make_split_files("{split}Y.npy", lambda rows: encode_npy(np.eye(10)[LABELS[rows]]))
    ),
    "npz with one array each": lambda: (
        make_split_files("k-{split}-imgs.npz", lambda rows: capture_bytes(np.savez, IMAGES[rows]))
        | make_split_files(
            "k-{split}-labels.npz", lambda rows: capture_bytes(np.savez, LABELS[rows])
        )
    ),
    "npz with other names": lambda: make_split_files(
        "{split}.npz",
        lambda rows: capture_bytes(
            np.savez, img=IMAGES[rows].transpose(1, 2, 0), digit=LABELS[rows, None]
        ),
    ),
    "npy for each class": lambda: {
        f"{split}/{digit}.npy": encode_npy(select_class(digit, rows))
        for split, rows in SPLIT_ROWS.items()
        for digit in set(LABELS[rows])
    },
    "matlab, H×W×3×N": lambda: make_split_files("{split}_28x28.mat", encode_svhn),
    "matlab structs": lambda: {
        "d.mat": capture_bytes(
            savemat,
            {
                split: {"data": FLAT_IMAGES[rows].T, "label": LABELS[rows]}
                for split, rows in SPLIT_ROWS.items()
            },
        )
    },
    "matlab matrices with a label column": lambda: {
        "d.mat": capture_bytes(
            savemat,
            {
                split: np.column_stack([FLAT_IMAGES[rows], LABELS[rows]])
                for split, rows in SPLIT_ROWS.items()
            },
        )
    },
    "hdf5": lambda: {
        "d.h5": encode_hdf5(
            make_split_files("{split}/data", lambda rows: FLAT_IMAGES[rows] / 255)
            | make_split_files("{split}/target", LABELS.__getitem__)
        )
    },
    "parquet of arrays": lambda: make_split_files(
        "{split}.parquet", lambda rows: encode_parquet(rows, pixels=IMAGES[rows].tolist())
    ),
    "zip of tables": lambda: {
        "a.zip": encode_zip(make_split_files("{split}.csv", format_pixel_csv))
    },
    "a zip for each split": lambda: {
        f"{split}.zip": encode_zip(make_image_files("{label}/{row}.png", split))
        for split in SPLIT_ROWS
    },
    "one split still zipped": lambda: (
        make_image_files(CLASS_DIRECTORIES, "train")
        | {"test.zip": encode_zip(make_image_files("{label}/{row}.png", "test"))}
    ),
    "tar.xz": lambda: {"set.tar.xz": encode_tar(make_image_files("./set/" + CLASS_DIRECTORIES))},
    "tar.gz with resource forks": lambda: {
        "set.tgz": encode_tar(
            make_image_files(CLASS_DIRECTORIES) | {"train/7/._0.png": b"\0"}, "w:gz"
        )
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_load_identical_dataset(tmp_path, name):
    files = LAYOUTS[name]()
    assert_has_reference_samples(load_files(tmp_path, files))
    if len(files) == 1:
        assert_has_reference_samples(load_training_dataset(tmp_path / next(iter(files))))
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == len(files)  # nothing is extracted


def test_named_training_file_includes_its_test_file(tmp_path):
    write_files(tmp_path, LAYOUTS["counts in names"]())
    assert_has_reference_samples(load_training_dataset(tmp_path / "mnist_train_60.csv"))


@pytest.mark.parametrize(
    ("pattern", "classes"),
    [
        ("{label}/{row}.png", ("@", "_", "train")),
        ("{label}/{row}.png", ("control", "test")),
        ("{label}/{row}.png", ("invalid", "unsure", "valid")),
        ("{label}/train_{row}.png", ("bus", "train")),
        ("{label}/{row}.png", ("even/2", "odd/1", "odd/3")),
        ("part{half}/{label}/{row}.png", ("cat", "dog")),
        ("images/{label}.{row}.png", ("cat", "dog")),
        ("{label}_{row}.png", ("great_dane", "pug")),
    ],
)
def test_class_names_come_from_paths(tmp_path, pattern, classes):
    files = {
        pattern.format(row=row, half=row // 6, label=classes[row % len(classes)]): encode_png(row)
        for row in range(12)
    }
    assert load_files(tmp_path, files).classes == classes


def test_class_directories_in_any_encoding_are_one_class(tmp_path):
    names = ["é", "e\u0301", os.fsdecode(b"\xe9"), "o"]  # NFC, NFD and Latin-1
    dataset = load_files(
        tmp_path, {f"{names[row % 4]}/{row}.png": encode_png(row) for row in range(12)}
    )
    assert dataset.classes == ("o", "é")
    assert dataset.description.class_counts == {"all": [3, 9]}


def test_class_directories_are_matched_by_name(tmp_path):
    images, labels = get_mnist_samples(40)
    write_class_directories(tmp_path / "train", images, labels)
    write_class_directories(tmp_path / "test", images[:3], [f"{label:02}" for label in labels[:3]])
    write_class_directories(tmp_path / "train", images[:1], [".ipynb_checkpoints"])
    write_files(tmp_path / "train", dict.fromkeys((".DS_Store", "7/Thumbs.db", "7/._0.png"), "-"))
    dataset = load_training_dataset(tmp_path)
    assert dataset.classes == tuple(sorted(set(map(str, labels))))
    np.testing.assert_array_equal(dataset.test.images, images[2::-1])
    np.testing.assert_array_equal(dataset.test.labels, labels[2::-1])
    assert dataset.test.sources[0].endswith("2.png")
    np.testing.assert_array_equal(dataset.train.images, images[np.argsort(labels, kind="stable")])
    assert [dataset.classes[index] for index in dataset.train.labels] == sorted(map(str, labels))


@pytest.mark.parametrize(
    "files",
    [
        make_image_files(CLASS_DIRECTORIES, "train")
        | make_image_files("test/unknown/{row}.png", "test"),
        make_image_files("{label}/{row}.png", "train") | make_image_files("test/{row}.png", "test"),
        # The test images reuse the training images' names.
        make_image_files("train/{row:04}.png", "train")
        | {
            "test/0001.png": encode_png(70),
            "labels.csv": format_manifest("{row:04},{label}", "id,breed\n", "train"),
        },
        # The test list has metadata, but not the training list's label column.
        make_image_files("{split}/{row}.png")
        | {
            "train.csv": format_manifest("{row},x,{label}", "id,site,target\n", "train"),
            "test.csv": format_manifest("{row},x", "id,site\n", "test"),
        },
    ],
)
def test_unlabeled_test_split_is_reported_and_unused(tmp_path, files):
    dataset = load_files(tmp_path, files)
    assert dataset.description.splits == {"train": 60}
    assert set(dataset.classes) <= set(DIGITS)
    assert dataset.test.name == "held-out"
    assert isinstance(dataset.diagnostics[0], diagnostics.UnlabeledSplit)


def test_ambiguous_file_names_require_label_pattern(tmp_path):
    write_files(tmp_path, {f"w{row // 4}_{row % 4}.png": encode_png(row) for row in range(16)})
    with pytest.raises(InputError, match="--label-pattern"):
        load_training_dataset(tmp_path)
    assert load_training_dataset(tmp_path, label_pattern=r"(w\d)_").classes == (
        "w0",
        "w1",
        "w2",
        "w3",
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            lambda: (
                make_image_files("{split}_a/{label}/{row}.png") | {"train_b/1/0.png": encode_png(0)}
            ),
            "train_a, train_b",
        ),
        (lambda: make_image_files("{split}/{row}.png", train="images", test="masks"), "no labels"),
        (lambda: {"m.pkl.gz": gzip.compress(pickle.dumps(IMAGES))}, "pickle.*numpy.savez"),
        (lambda: {"data_batch_1": pickle.dumps({b"data": IMAGES})}, "pickle"),
        (lambda: {"d.txt": "7 203:84 204:185 205:159 206:151\n"}, "LIBSVM.*load_svmlight_file"),
        (lambda: {"d.ods": encode_zip({"sheet.xml": "-"})}, "spreadsheet.*CSV"),
        (lambda: {"d.xlsx": encode_xlsx(format_pixel_csv([0, 1]))}, "spreadsheet.*CSV"),
        (lambda: {"d.7z": b"7z\xbc\xaf'\x1c"}, "Unpack it"),
        (lambda: {"d.mat": capture_bytes(savemat, {"x": IMAGES})[:900]}, "d.mat as a MATLAB file"),
        (lambda: {"d.h5": encode_hdf5({"x": IMAGES})[:3000]}, "d.h5 as HDF5"),
        (lambda: {"d.parquet": encode_parquet(np.arange(9))[:900]}, "d.parquet as parquet"),
        (
            lambda: {"d.npz": capture_bytes(np.savez, x=np.array([{}]), y=[1])},
            "more than plain arrays",
        ),
        (
            lambda: {"d.npz": capture_bytes(np.savez, this=[1], that=[1])},
            "holds that.*, this.*Expected names such as x_train",
        ),
    ],
)
def test_refusal_names_its_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load_files(tmp_path, files())


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("class directories", {"label_column": "nonsense"}, "--label-column 'nonsense'"),
        ("npy pairs", {"label_column": "nonsense"}, "no labels called 'nonsense'"),
        ("counts in names", {"label_pattern": "(.)"}, "--label-pattern"),
        ("class directories", {"images": "nowhere"}, "--images nowhere"),
        ("class directories", {"labels": "nowhere.csv"}, "--labels nowhere.csv"),
    ],
)
def test_option_that_matches_nothing_is_refused(tmp_path, layout, options, message):
    with pytest.raises(InputError, match=message):
        load_files(tmp_path, LAYOUTS[layout](), **options)


def test_images_and_labels_options_need_no_data_argument(tmp_path):
    write_files(
        tmp_path, make_image_files("a/b/{split}/{row}.png") | {"c/x.csv": format_manifest(MANIFEST)}
    )
    assert_has_reference_samples(
        load_training_dataset(None, images=tmp_path / "a/b", labels=tmp_path / "c/x.csv")
    )


def test_images_option_drops_listed_images_outside_it(tmp_path):
    dataset = load_files(tmp_path, LAYOUTS["one manifest over split directories"](), images="test")
    assert dataset.description.splits == {"all": 30}


def test_images_option_selects_directory_inside_archive(tmp_path):
    write_files(tmp_path, LAYOUTS["tar.xz"]())
    dataset = load_training_dataset(tmp_path / "set.tar.xz", images="set/train")
    assert dataset.description.splits == {"train": 60}


@pytest.mark.parametrize("name", ["answers.npy", "answers.txt"])
def test_labels_option_pairs_with_array(tmp_path, name):
    files = {
        "digits.npy": encode_npy(IMAGES),
        "answers.npy": encode_npy(LABELS),
        "answers.txt": format_csv(LABELS),
    }
    write_files(tmp_path, files)
    for data in (tmp_path / "digits.npy", tmp_path):
        np.testing.assert_array_equal(
            load_for_mnist_model(data, labels=tmp_path / name).labels, LABELS
        )
