"""Tables that name image files."""

import numpy as np
import pytest
from helpers.dataset_files import (
    IMAGES,
    LABELS,
    encode_image,
    encode_png,
    format_manifest,
    load_files,
    make_image_files,
    write_files,
)
from helpers.datasets import load_for_mnist_model, load_training_dataset

from mnistlm import InputError
from mnistlm.datasets import diagnostics

TWO_IMAGES = {"a/0.png": encode_png(0), "a/1.png": encode_png(1)}


def make_labeled_files(labels):
    rows = "".join(f"{row}.png,{label}\n" for row, label in enumerate(labels))
    images = {f"{row}.png": encode_png(row) for row in range(len(labels))}
    return images | {"labels.csv": "file,label\n" + rows}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_manifest_loads_in_common_encodings(tmp_path, encoding):
    files = make_labeled_files(["zéro", "œuf", "unité"] * 4)
    files["labels.csv"] = (
        files["labels.csv"].replace(",", ";").replace("\n", "\r\n").encode(encoding)
    )
    assert load_files(tmp_path, files).classes == ("unité", "zéro", "œuf")


def test_manifest_with_boxes_gives_crops(tmp_path):
    rows = "".join(f"sheet.png,{row % 2},{28 * row},0,28,28\n" for row in range(12))
    write_files(
        tmp_path,
        {
            "sheet.png": encode_image(np.hstack(IMAGES[:12])),
            "boxes.csv": "file,label,left,top,width,height\n" + rows,
        },
    )
    np.testing.assert_array_equal(load_for_mnist_model(tmp_path / "boxes.csv").images, IMAGES[:12])


def test_named_manifest_finds_images_in_sibling_directory(tmp_path):
    manifests = {
        "data/legend.csv": format_manifest("{row}.png,{label}"),
        "data/subset.csv": format_manifest("{row}.png,{label}", only="test"),
    }
    with pytest.raises(InputError, match=r"several lists.*legend\.csv.*--labels"):
        load_files(tmp_path, make_image_files("images/{row}.png") | manifests)
    np.testing.assert_array_equal(load_for_mnist_model(tmp_path / "data/legend.csv").labels, LABELS)
    subset = load_training_dataset(tmp_path / "data/subset.csv")
    assert len(subset.diagnostics[0].paths) == 60


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("a/1.png,x\nb/0.png,y\n", "line 2 lists 'b/0.png', but cannot find"),
        ("a/7,x\na/0.png,x\na/1.png,y\n", "line 1 lists 'a/7'"),
        ("file,label\na/0.png,x\na/1.png,\n", "line 3: expected a label"),
        ("a/0.png,x\na/0.png,y\n", "line 2 gives .* a second"),
        ("a/0.png,1,5\na/1.png,2\na/1.png,2\n", "line 1 has 3 fields, not 2"),
        ("file,cat,dog\na/0.png,1,0\na/1.png,1,1\n", "line 3 has 2 labels. Multi-label"),
        ("file,cat,dog\na/0.png,1,0\na/1.png,0,0\n", "line 3 has no 1"),
        ("file,writer,answer\na/0.png,a,x\na/1.png,a,y\n", "'writer' or 'answer'.*--label-column"),
        ("file,split,label\na/0.png,train,x\na/1.png,extra,y\n", "line 3: expected train.*'extra'"),
    ],
)
def test_invalid_row_is_located(tmp_path, manifest, message):
    with pytest.raises(InputError, match=message):
        load_files(tmp_path, TWO_IMAGES | {"l.csv": manifest})


@pytest.mark.parametrize("delimiter", [" ", "|"])
def test_combined_tags_are_refused_unless_column_is_named(tmp_path, delimiter):
    labels = ["sun", "rain", "fog", f"sun{delimiter}rain", f"rain{delimiter}fog"] * 4
    with pytest.raises(InputError, match=r"multi-label.*3 tags.*5 label combinations"):
        load_files(tmp_path, make_labeled_files(labels))
    dataset = load_training_dataset(tmp_path, label_column="label")
    assert diagnostics.TagCombinations(3, 5) in dataset.diagnostics


def test_class_names_of_several_words_are_not_tags(tmp_path):
    classes = ("apple", "apple green", "apple red", "orange", "pear green")
    assert load_files(tmp_path, make_labeled_files(classes * 4)).classes == classes


def test_transcriptions_are_refused_for_classifier(tmp_path):
    with pytest.raises(InputError, match=r"30 different labels.*'reader'"):
        load_files(tmp_path, make_labeled_files([f"word{row}" for row in range(30)]))
