"""Text tables with one image in each row."""

import gzip

import numpy as np
import pytest
from helpers.dataset_files import FLAT_IMAGES, IMAGES, LABELS, load_files, write_files
from helpers.datasets import DIGITS, load_for_mnist_model

from mnistlm import InputError
from mnistlm.datasets import diagnostics, load_prediction_inputs
from mnistlm.datasets.readers import pixel_table
from mnistlm.imaging import MNIST_CONFIG

PIXEL_NAMES = [f"pixel{index}" for index in range(784)]
GRID_NAMES = [f"{row}x{column}" for row in range(1, 29) for column in range(1, 29)]
ONE_HOT = np.eye(10, dtype=int)


def put_label_first(index, label, pixels):
    return [label, *pixels]


def put_label_last(index, label, pixels):
    return [*pixels, label]


def put_index_first(index, label, pixels):
    return [index, label, *pixels]


def omit_label(index, label, pixels):
    return list(pixels)


def format_table(header=None, make_row=put_label_first, delimiter=",", count=12):
    rows = [make_row(index, LABELS[index], FLAT_IMAGES[index]) for index in range(count)]
    return "".join(delimiter.join(map(str, cells)) + "\n" for cells in [header, *rows] if cells)


def format_arff(format_label, class_type="real"):
    attributes = "".join(f"@attribute '{name}' real\n" for name in PIXEL_NAMES)
    rows = format_table(make_row=lambda index, label, pixels: [*pixels, format_label(label)])
    return f"% digits\n@RELATION d\n{attributes}@attribute class {class_type}\n@DATA\n{rows}"


def load_table(directory, content, **options):
    write_files(directory, {"digits.csv": content})
    return load_for_mnist_model(directory / "digits.csv", "test", **options)


HEADER = ["label", *PIXEL_NAMES]
VARIANTS = {
    "no header": format_table,
    "header": lambda: format_table(HEADER),
    "grid header": lambda: format_table(["label", *GRID_NAMES]),
    "label last": lambda: format_table(make_row=put_label_last),
    "class last": lambda: format_table([*PIXEL_NAMES, "class"], put_label_last),
    "unusual label name": lambda: format_table([*PIXEL_NAMES, "Ziffer"], put_label_last),
    "numbered header": lambda: format_table(list(range(785))),
    "uniform header": lambda: format_table([f"V{index}" for index in range(785)], put_label_last),
    "pandas index": lambda: format_table(["", "label", *range(784)], put_index_first),
    "named index": lambda: format_table(["id", *HEADER], put_index_first),
    "unnamed index": lambda: format_table(make_row=put_index_first),
    "file names": lambda: format_table(
        make_row=lambda index, label, pixels: [f"{index}.png", *pixels, label]
    ),
    "sorted names": lambda: format_table(
        ["label", *sorted(PIXEL_NAMES)],
        lambda _, label, pixels: [label, *pixels[np.argsort(PIXEL_NAMES)]],
    ),
    "semicolons": lambda: format_table(HEADER, delimiter=";"),
    "tabs": lambda: format_table(delimiter="\t"),
    "spaces": lambda: format_table(delimiter="  ").replace("\n", " \n"),
    "padding": lambda: format_table(HEADER, delimiter=", "),
    "quotes": lambda: format_table(
        make_row=lambda _, label, pixels: [f'"{x}"' for x in (label, *pixels)]
    ),
    "byte-order mark and CRLF": lambda: "\ufeff" + format_table(HEADER).replace("\n", "\r\n"),
    "bare CR": lambda: format_table().replace("\n", "\r"),
    "utf-16": lambda: format_table(HEADER, delimiter="\t").encode("utf-16"),
    "cp1252": lambda: format_table(["étiquette", *PIXEL_NAMES]).encode("cp1252"),
    "empty rows": lambda: format_table().replace("\n", "\n\n" + "," * 784 + "\n"),
    "trailing delimiter": lambda: format_table(HEADER).replace("\n", ",\n"),
    "empty first column": lambda: "," + format_table(HEADER).replace("\n", "\n,"),
    "title": lambda: "Digits, by class" + "," * 783 + "\n\n" + format_table(HEADER),
    "title without header": lambda: "My 12 digits\n" + format_table(),
    "one-hot first": lambda: format_table(
        make_row=lambda _, label, pixels: [*ONE_HOT[label], *pixels]
    ),
    "one-hot last": lambda: format_table(
        make_row=lambda _, label, pixels: [*pixels, *ONE_HOT[label] * 1.0], delimiter=" "
    ),
    "named one-hot": lambda: format_table(
        [*PIXEL_NAMES, *(f"is_{digit}" for digit in DIGITS)],
        lambda _, label, pixels: [*pixels, *ONE_HOT[label] * 1.0],
    ),
    "empty column of notes": lambda: format_table(
        [*PIXEL_NAMES, "label", "note"], lambda _, label, pixels: [*pixels, label, ""]
    ),
    "pixels in one cell": lambda: format_table(
        ["emotion", "pixels", "Usage"],
        lambda _, label, pixels: [label, " ".join(map(str, pixels)), "Training"],
    ),
    "interleaved color": lambda: format_table(
        make_row=lambda _, label, pixels: [*pixels.repeat(3), label]
    ),
    "planar color": lambda: format_table(
        make_row=lambda _, label, pixels: [label, *np.tile(pixels, 3)]
    ),
    "arff": lambda: format_arff("'{}'".format),
    "gzip": lambda: gzip.compress(format_table().encode()),
    "0..1": lambda: format_table(
        make_row=lambda _, label, pixels: [f"{label:.18e}", *pixels / 255]
    ),
    "-1..1": lambda: format_table(
        make_row=lambda _, label, pixels: [*pixels / 127.5 - 1, f"{label}.0000"]
    ),
    "decimal commas": lambda: format_table(
        make_row=lambda _, label, pixels: [label, *pixels / 255], delimiter=";"
    ).replace(".", ","),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_table_variants_load_identical_samples(tmp_path, monkeypatch, name):
    monkeypatch.setattr(pixel_table, "CHUNK_CELL_COUNT", 4000)
    split = load_table(tmp_path, VARIANTS[name]())
    np.testing.assert_array_equal(split.images, IMAGES[:12])
    np.testing.assert_array_equal(split.labels, LABELS[:12])


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (300, "0,0", r"line 5, column 786: the row has 786 fields, not 785"),
        (300, "abc", r"line 5, column 301 \(pixel299\): expected a number, found 'abc'"),
        (300, "NaN", r"line 5, column 301 .*'NaN'"),
        (300, "", r"line 5, column 301 .*an empty cell"),
        (1, "?", r"line 5, column 2 .*'\?'"),
        (0, "NaN", r"line 5, column 1 \(label\): expected a label"),
        (0, "", r"line 5, column 1 \(label\): expected a label"),
        (0, "about 5", r"line 5, column 1 \(label\): expected a label"),
    ],
)
def test_invalid_cell_is_located(tmp_path, column, cell, message):
    rows = [line.split(",") for line in format_table(HEADER).splitlines()]
    rows[4][column] = cell
    with pytest.raises(InputError, match=f"digits.csv.*{message}"):
        load_table(tmp_path, "\n".join(map(",".join, rows)))


def test_label_column_option_selects_by_position(tmp_path):
    content = format_table(make_row=lambda _, label, pixels: [*pixels, 0])
    with pytest.raises(InputError, match=r"first column or the last\. Give --label-column"):
        load_table(tmp_path, content)
    for option in ("last", "785"):
        np.testing.assert_array_equal(
            load_table(tmp_path, content, label_column=option).images, IMAGES[:12]
        )


def test_label_column_option_selects_by_name(tmp_path):
    content = format_table(["writer", "answer", *PIXEL_NAMES], put_index_first)
    with pytest.raises(InputError, match=r"'writer' or 'answer'\. Give --label-column"):
        load_table(tmp_path, content)
    with pytest.raises(InputError, match="Did you mean 'answer'"):
        load_table(tmp_path, content, label_column="anser")
    np.testing.assert_array_equal(
        load_table(tmp_path, content, label_column="answer").labels, LABELS[:12]
    )


@pytest.mark.parametrize("header", [None, PIXEL_NAMES])
def test_unlabeled_table_loads_only_for_prediction(tmp_path, header):
    with pytest.raises(InputError, match="no labels"):
        load_table(tmp_path, format_table(header, omit_label))
    np.testing.assert_array_equal(
        load_prediction_inputs(tmp_path, MNIST_CONFIG).images, IMAGES[:12]
    )


@pytest.mark.parametrize("label_column", [None, "label"])
def test_competition_test_table_is_unused(tmp_path, label_column):
    files = {
        "train.csv": format_table(HEADER, count=30),
        "test.csv": format_table(PIXEL_NAMES, omit_label),
        "sample_submission.csv": "ImageId,Label\n1,0\n",
    }
    dataset = load_files(tmp_path, files, label_column=label_column)
    assert (len(dataset.train.labels), len(dataset.test.labels)) == (27, 3)
    assert dataset.diagnostics[0] == diagnostics.UnlabeledSplit(str(tmp_path / "test.csv"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "2 columns"),
        ("Some words.\n", "no rows of numbers"),
        (b"\1\0\2\0\xff", "CSV UTF-8"),
    ],
)
def test_other_content_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, content)


def load_classes(directory, names, **options):
    content = format_table(
        make_row=lambda index, _, pixels: [names[index % len(names)], *pixels], delimiter=";"
    )
    return set(load_files(directory, {"signs.csv": content}, **options).classes)


@pytest.mark.parametrize("names", [",.?7", ["ka", "na", "ni"]])
def test_symbols_and_syllables_are_classes(tmp_path, names):
    assert load_classes(tmp_path, names) == set(names)


@pytest.mark.parametrize("missing", ["NaN", "?", "NA"])
def test_missing_label_is_refused_unless_relabeled(tmp_path, missing):
    with pytest.raises(InputError, match=r"line 3, column 1: expected a label.*--relabel"):
        load_classes(tmp_path, ["A", "B", missing])
    assert load_classes(tmp_path, ["A", "B", missing], relabel={missing: "C"}) == {"A", "B", "C"}


def test_arff_quoted_values_are_unquoted(tmp_path):
    values = [r" 'it\'s'", ' "a, b" % a comment', "'50%'"]
    content = format_arff(lambda label: values[label % 3], r"""{'it\'s', "a, b", '50%'}""")
    dataset = load_files(tmp_path, {"d.arff": content})
    assert dataset.classes == ("50%", "a, b", "it's")
    assert dataset.declared_classes == ("it's", "a, b", "50%")
