"""Every file, shard and row is used, harmless or unexplained."""

import json
import os

import numpy as np
import pytest
from helpers.dataset_files import (
    IMAGES,
    LABELS,
    SAMPLES,
    SPLIT_ROWS,
    assert_has_reference_samples,
    encode_hdf5,
    encode_image,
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
from helpers.datasets import DIGITS, encode_idx, load_for_mnist_model, load_training_dataset

from mnistlm import InputError
from mnistlm.datasets import diagnostics

CLASS_DIRECTORIES = make_image_files("{split}/{label}/{row}.png")
LABELED_NAMES = make_image_files("{split}/{label}_{row}.png")
LISTED_IMAGES = make_image_files("{split}/{row}.png")
MANIFEST = format_manifest("{split}/{row}.png,{label}")
LISTED = LISTED_IMAGES | {"labels.csv": MANIFEST}
TABLES = make_split_files("{split}.csv", format_pixel_csv)
IDX = make_split_files(
    "{split}-images-idx3-ubyte", lambda rows: encode_idx(IMAGES[rows])
) | make_split_files("{split}-labels-idx1-ubyte", lambda rows: encode_idx(LABELS[rows]))
SHARD_ROWS = np.split(SPLIT_ROWS["train"], 3)
FIGURE = encode_image(np.zeros((50, 80), np.uint8))
VOC = "<annotation><filename>0.png</filename><object><name>7</name></object></annotation>"
COCO = json.dumps(
    {
        "images": [{"id": 0, "file_name": "0.png"}],
        "annotations": [{"image_id": 0, "category_id": 7}],
    }
)
WEIGHTS = encode_hdf5({"conv/kernel:0": np.ones((3, 3, 3, 16)), "conv/bias:0": np.ones(16)})


def make_parquet_shards(pattern="train-{:05}-of-00003.parquet", first=0):
    shards = {
        pattern.format(index): encode_parquet(rows) for index, rows in enumerate(SHARD_ROWS, first)
    }
    return shards | {"test-00000-of-00001.parquet": encode_parquet(SPLIT_ROWS["test"])}


def make_npy_shards():
    files = {"x_test.npy": encode_npy(IMAGES[60:]), "y_test.npy": encode_npy(LABELS[60:])}
    for index, rows in enumerate(SHARD_ROWS):
        files[f"x_train_{index}.npy"] = encode_npy(IMAGES[rows])
        files[f"y_train_{index}.npy"] = encode_npy(LABELS[rows])
    return files


def remove(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def make_sidecars(pattern, content):
    return {pattern.format(**sample): content for sample in SAMPLES}


HARMLESS = {
    "documentation and code": (
        CLASS_DIRECTORIES,
        {
            "README.md": "# Digits",
            "LICENSE.txt": "train/7/0.png CC-BY",
            "train.py": "-",
            "md5sums.txt": format_manifest("{row}f  {split}/{label}/{row}.png", ""),
        },
    ),
    "a readme that names images": (
        LABELED_NAMES,
        {"readme.txt": "Digits\nEach file is named LABEL_N.png where N counts up"},
    ),
    "weights": (
        CLASS_DIRECTORIES,
        {"keras_model.h5": WEIGHTS, "net.h5": WEIGHTS, "best.pt": "-", "pytorch_model.bin": "-"},
    ),
    "figures": (
        CLASS_DIRECTORIES,
        {"docs/a.png": encode_png(0), "preview.png": encode_png(1), "digits.png": FIGURE},
    ),
    "a directory of figures": (
        make_image_files("{label}/{split}/{row}.png"),
        {"assets/a.png": FIGURE},
    ),
    "a table of classes": (
        CLASS_DIRECTORIES,
        {"classes.csv": "id,label\n" + format_csv(range(10), range(10))},
    ),
    "attributes": (
        CLASS_DIRECTORIES,
        {"image_attribute_labels.txt": format_manifest("x{row} 1\nx{row} 2", "")},
    ),
    "figures beside tables": (TABLES, {"docs/a.png": encode_png(0), "img/b.png": encode_png(1)}),
    "lists of classes": (
        CLASS_DIRECTORIES,
        {
            "labels.txt": "\n".join(DIGITS),
            "label_map.json": json.dumps(dict(zip(DIGITS, DIGITS, strict=True))),
        },
    ),
    "labels that agree": (
        CLASS_DIRECTORIES,
        {"image_class_labels.txt": format_manifest("x{row} {label}", "")},
    ),
    "numbered list of images": (
        CLASS_DIRECTORIES,
        {"images.txt": format_manifest("{row} {split}/{label}/{row}.png", "")},
    ),
    "a training log": (
        CLASS_DIRECTORIES,
        {"history.csv": "epoch,loss\n" + format_csv(range(20), range(20))},
    ),
    "a wide log beside tables": (TABLES, {"metrics.csv": format_csv(np.ones((5, 12)))}),
    "predictions": (
        CLASS_DIRECTORIES,
        {
            "out.csv": "source,label,problem,score_0\ntrain/7/0.png,3,,0.5\n",
            "sample_submission.csv": "id,label\n0.png,1\n",
        },
    ),
    "segmentation masks": (
        make_image_files("{split}/{label}/images/{row}.png"),
        make_sidecars("{split}/{label}/masks/{row}.png", encode_png(0)),
    ),
    "images to predict": (CLASS_DIRECTORIES, {"seg_pred/1.png": encode_png(0)}),
    "annotations by class": (
        CLASS_DIRECTORIES,
        make_sidecars("Annotations/{label}/{row}.xml", VOC),
    ),
    "annotations beside a manifest": (LISTED, make_sidecars("xml/{row}.xml", VOC)),
    "the unpacked archive": (
        CLASS_DIRECTORIES,
        {
            "all.tar.gz": encode_tar(CLASS_DIRECTORIES, "w:gz"),
            "code.zip": encode_zip({"a.py": "-"}),
        },
    ),
    "a nested copy": (
        CLASS_DIRECTORIES,
        {f"digits/{name}": content for name, content in CLASS_DIRECTORIES.items()},
    ),
    "a less exact split name": (
        CLASS_DIRECTORIES,
        {"train_old/1/0.png": encode_png(0), "test_small/1/0.png": encode_png(0)},
    ),
    "a subset of a table": (TABLES, {"train_10.csv": format_pixel_csv(np.arange(10))}),
    "the same samples as a table": (
        CLASS_DIRECTORIES,
        {"digits.csv": format_pixel_csv(np.arange(90))},
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_files_are_listed_as_skipped(tmp_path, name):
    files, extra_files = HARMLESS[name]
    dataset = load_files(tmp_path, files | extra_files)
    assert_has_reference_samples(dataset)
    skipped_paths = tuple(skipped.file for skipped in dataset.description.skipped)
    assert [
        name for name in extra_files if not str(tmp_path / name).startswith(skipped_paths)
    ] == []


UNEXPLAINED = {
    "a stray beside the classes": (
        CLASS_DIRECTORIES | {"train/0.png": encode_png(89)},
        r"train/0\.png.*--images",
    ),
    "a directory beside the splits": (
        CLASS_DIRECTORIES | {"more/7/a.png": encode_png(0)},
        r"more/7/a\.png.*--images",
    ),
    "a numbered split directory": (
        CLASS_DIRECTORIES | {"train2/7/a.png": encode_png(0)},
        r"train2/7/a\.png",
    ),
    "an unsupported image": (CLASS_DIRECTORIES | {"train/7/a.jp2": "-"}, r"a\.jp2.*Convert"),
    "an archive of other images": (
        CLASS_DIRECTORIES | {"more.zip": encode_zip({"a.png": encode_png(0)})},
        r"more\.zip.*Unpack",
    ),
    "an unfinished download": (TABLES | {"val.csv.part": "-"}, r"val\.csv\.part"),
    "unlisted images": (
        LISTED | {"labels.csv": MANIFEST[: MANIFEST.index("test/80")]},
        r"10 images.*test/80\.png.*--labels",
    ),
    "a manifest cut in a label": (
        make_image_files("{row}.png") | {"l.csv": format_manifest("{row}.png,digit{label}")[:-3]},
        "line 91 looks cut off",
    ),
    "an empty manifest": (LABELED_NAMES | {"metadata.csv": ""}, r"metadata\.csv is empty"),
    "a pointer for a manifest": (
        CLASS_DIRECTORIES | {"labels.csv": "version https://git-lfs"},
        "Git LFS.*--images",
    ),
    "a damaged spreadsheet": (
        CLASS_DIRECTORIES | {"labels.xlsx": encode_xlsx(MANIFEST)[:900]},
        r"labels\.xlsx",
    ),
    "a manifest of other files": (
        LABELED_NAMES | {"metadata.csv": format_manifest("{row}.jpg,{label}")},
        r"metadata\.csv.*names none",
    ),
    "a label array": (LABELED_NAMES | {"imagelabels.npy": encode_npy(LABELS)}, r"imagelabels\.npy"),
    "a validation split without labels": (
        CLASS_DIRECTORIES | {"val/a.png": encode_png(0)},
        "validation split",
    ),
    "COCO": (LABELED_NAMES | {"train/_annotations.coco.json": COCO}, r"coco\.json holds COCO.*CSV"),
    "VOC": (LISTED_IMAGES | make_sidecars("Annotations/{row}.xml", VOC), "Pascal VOC"),
    "YOLO": (LISTED_IMAGES | make_sidecars("labels/{row}.txt", "7 0.5 0.5 0.2 0.2\n"), "YOLO"),
    "a text for each image": (
        LISTED_IMAGES | make_sidecars("{split}/{row}.gt.txt", "seven"),
        "per-image label files",
    ),
    "a table for each image": (
        LISTED_IMAGES | make_sidecars("{split}/{row}.csv", format_csv(np.ones((9, 9)))),
        "per-image label files",
    ),
    "labels in JSON": (
        CLASS_DIRECTORIES | {"dataset.json": json.dumps({f"{row}.png": 1 for row in range(90)})},
        "JSON annotations",
    ),
    "a second dataset": (
        CLASS_DIRECTORIES | {"other.csv": format_pixel_csv(np.arange(20))},
        r"other\.csv.*--images",
    ),
    "a table in no split": (
        TABLES | {"more.csv": format_pixel_csv(np.arange(20))},
        r"more\.csv.*no split",
    ),
    "a numbered table": (
        TABLES | {"train_2.csv": format_pixel_csv(np.arange(20))},
        r"train_2\.csv",
    ),
    "labels without images": (
        remove(IDX, "test-images-idx3-ubyte"),
        "test-labels.*images are missing",
    ),
    "images without labels": (remove(IDX, "test-labels-idx1-ubyte"), "test-images.*no label file"),
    "a missing shard": (
        remove(make_parquet_shards(), "train-00002-of-00003.parquet"),
        "2 of the 3 shards.*shard 2",
    ),
    "a gap in the shards": (
        remove(make_npy_shards(), "x_train_1.npy", "y_train_1.npy"),
        "shard 1 is missing",
    ),
    "a shard without labels": (remove(make_npy_shards(), "y_train_1.npy"), r"x_train_1\.npy"),
    "an unreadable class": (CLASS_DIRECTORIES | {"train/z/a.png": "-"}, "class 'z'"),
    "many unreadable images": (
        CLASS_DIRECTORIES | {f"train/7/a{index}.png": "-" for index in range(9)},
        "9 of the 69 images",
    ),
}


@pytest.mark.parametrize("name", UNEXPLAINED)
def test_unexplained_files_stop_loading(tmp_path, name):
    files, message = UNEXPLAINED[name]
    with pytest.raises(InputError, match=message):
        load_files(tmp_path, files)


@pytest.mark.parametrize(
    ("name", "options", "sample_count"),
    [
        ("a directory beside the splits", {"images": "train"}, 60),
        ("a pointer for a manifest", {"images": "."}, 90),
        ("a second dataset", {"images": "."}, 90),
        ("unlisted images", {"labels": "labels.csv"}, 80),
        ("COCO", {"label_pattern": r"^(\d)_"}, 90),
    ],
)
def test_named_option_settles_refusal(tmp_path, monkeypatch, name, options, sample_count):
    monkeypatch.chdir(tmp_path)
    dataset = load_files(tmp_path, UNEXPLAINED[name][0], **options)
    assert sum(dataset.description.splits.values()) == sample_count


def test_shard_directories_are_not_classes(tmp_path):
    files = {f"Images{1 + row // 45}/image_{row}.png": encode_png(row) for row in range(90)}
    files["labels.xlsx"] = encode_xlsx(format_manifest("{row},{label}", ""))
    with pytest.raises(InputError, match=r"labels\.xlsx.*--labels"):
        load_files(tmp_path, files)
    np.testing.assert_array_equal(
        load_for_mnist_model(tmp_path, labels="labels.xlsx").labels, LABELS
    )


@pytest.mark.parametrize(
    "files",
    [
        make_parquet_shards(),
        make_parquet_shards(first=1),
        make_parquet_shards("train-{0:05}-of-00003-9f{0}c2ab01{0}e.parquet"),
        make_parquet_shards("train/{:04}.parquet"),
        make_npy_shards(),
    ],
)
def test_all_shards_are_loaded(tmp_path, files):
    assert_has_reference_samples(load_files(tmp_path, files))


def test_named_shard_is_used_alone(tmp_path):
    write_files(tmp_path, make_parquet_shards())
    dataset = load_training_dataset(tmp_path / "train-00001-of-00003.parquet")
    assert dataset.description.splits == {"train": 20, "test": 30}
    assert isinstance(dataset.diagnostics[0], diagnostics.SingleShard)


# Datasets whose files record how many samples there are, so that any loss can be detected.
DAMAGE_TARGETS = {
    "manifest": make_image_files("images/{row}.png")
    | {"labels.csv": format_manifest("{row}.png,{split},{label}", "file,split,label\n")},
    "manifest over writer directories": make_image_files(
        "{split}/{row}.png", train="anna", test="ben"
    )
    | {"meta.csv": format_manifest("{row}.png,{label},{split}", "file,digit,split\n")},
    "validation manifest": make_image_files("train/{label}/{row}.png", "train")
    | make_image_files("val/{row}.png", "test")
    | {"val.csv": format_manifest("{row}.png,{label}", only="test")},
    "spreadsheet": LISTED_IMAGES | {"labels.xlsx": encode_xlsx(MANIFEST)},
    "idx": IDX,
    "parquet": make_parquet_shards(first=1),
    "npy": make_npy_shards(),
    "npz": {"d.npz": encode_zip(make_npy_shards())},
    "tar": {"d.tar": encode_tar(CLASS_DIRECTORIES, "w")},
    "tar.gz": {"d.tar.gz": encode_tar(CLASS_DIRECTORIES, "w:gz")},
    "zip": {"d.zip": encode_zip(LISTED | {"labels.csv": MANIFEST.encode()})},
}
# Without one of these, the rest is a valid dataset of its own.
UNDETECTABLE_LOSSES = {"meta.csv", "test-00000-of-00001.parquet", "y_test.npy"}
STRAYS = {
    "stray.png": encode_png(3),
    "notes.txt": "1 2\n3 4\n",
    "more.csv": format_pixel_csv([0, 1]),
    "labels_2.csv": "0.png,9\n",
    "data.bin": "-",
    "x.npy": encode_npy(IMAGES[:4]),
}


def damage_files(files, rng):
    """Return `files` with one truncated, dropped, moved or added, and the action in words."""
    data_names = [name for name in files if not name.endswith(".png")]
    name = str(rng.choice(data_names))
    content = files[name]
    directory = str(
        rng.choice(["", "other/", *sorted({os.path.dirname(x) + "/" for x in files if "/" in x})])
    )
    action = rng.choice(
        ["truncate", "truncate at a boundary", "drop", "drop an image", "move", "add"]
    )
    if action.startswith("truncate"):
        length = int(rng.integers(len(content)))
        if action != "truncate":
            length = (
                content.rfind("\n", 0, length) + 1
                if isinstance(content, str)
                else length // 512 * 512
            )
        return files | {name: content[:length]}, f"truncate {name} to {length}"
    if action == "drop" and name not in UNDETECTABLE_LOSSES:
        return remove(files, name), f"drop {name}"
    listed_names = [x for x in files if x.endswith(".png") and x.count("/") == 1]
    if action == "drop an image" and listed_names:
        name = str(rng.choice(listed_names))
        return remove(files, name), f"drop {name}"
    if action == "move":
        return remove(files, name) | {directory + name: content}, f"move {name} to {directory}"
    stray = str(rng.choice(list(STRAYS)))
    if stray.endswith(".png") and directory.count("/") > 1:  # it would be a sample of that class
        directory = ""
    return files | {directory + stray: STRAYS[stray]}, f"add {directory}{stray}"


@pytest.mark.parametrize("name", DAMAGE_TARGETS)
def test_damaged_dataset_loads_unchanged_or_raises(tmp_path, name):
    assert_has_reference_samples(load_files(tmp_path / "intact", DAMAGE_TARGETS[name]))
    rng = np.random.default_rng(0)
    refusal_count = 0
    for trial in range(int(os.environ.get("DAMAGE_TRIALS", "20"))):
        files, action = damage_files(DAMAGE_TARGETS[name], rng)
        print(trial, action)  # pytest shows it on failure
        try:
            dataset = load_files(tmp_path / str(trial), files)
        except InputError:
            refusal_count += 1
        else:
            assert_has_reference_samples(dataset)
    assert refusal_count > 0


def test_nested_copy_of_class_directories_adds_no_classes(tmp_path):
    files = make_image_files("{label}/{row}.png") | make_image_files("digits/{label}/{row}.png")
    assert load_files(tmp_path, files).description.splits == {"all": len(SAMPLES)}


def test_nested_copy_with_changed_image_is_unexplained(tmp_path):
    copies = make_image_files("digits/{label}/{row}.png")
    copies[f"digits/{LABELS[59]}/59.png"] = encode_png(0)
    with pytest.raises(InputError, match=r"1 image outside.*59\.png"):
        load_files(tmp_path, make_image_files("{label}/{row}.png") | copies)


def test_metadata_without_label_column_yields_to_class_directories(tmp_path):
    table = format_manifest("{split}/{label}/{row}.png,28,{row}", "file,width,source\n")
    dataset = load_files(tmp_path, CLASS_DIRECTORIES | {"metadata.csv": table})
    assert_has_reference_samples(dataset)
    assert any(isinstance(x, diagnostics.MetadataIgnored) for x in dataset.diagnostics)


def test_single_column_that_contradicts_class_directories_needs_option(tmp_path):
    rows = [f"{path},{'ab'[index % 2]}\n" for index, path in enumerate(CLASS_DIRECTORIES)]
    files = CLASS_DIRECTORIES | {"metadata.csv": "file,writer\n" + "".join(rows)}
    with pytest.raises(InputError, match="--label-column 'writer', or --label-column none"):
        load_files(tmp_path, files)
    assert load_files(tmp_path, files, label_column="writer").classes == ("a", "b")
    assert_has_reference_samples(load_files(tmp_path, files, label_column="none"))


def test_preallocated_tar_with_zero_tail_is_refused(tmp_path):
    archive = encode_tar(CLASS_DIRECTORIES, "w") + bytes(2 << 20)
    with pytest.raises(InputError, match="only zeros"):
        load_training_dataset(write_files(tmp_path, {"a.tar": archive}) / "a.tar")


def test_class_named_like_figure_directory_is_kept(tmp_path):
    names = ["figs", *(f"fruit{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")]
    files = {f"{names[row % 27]}/{row}.png": encode_png(row) for row in range(81)}
    assert set(load_files(tmp_path, files).classes) == set(names)


def test_broken_link_to_class_directory_is_unexplained(tmp_path):
    (write_files(tmp_path, CLASS_DIRECTORIES) / "train" / "x").symlink_to(tmp_path / "absent")
    with pytest.raises(InputError, match="broken symbolic link"):
        load_training_dataset(tmp_path)
