"""Holding samples out, keeping copies together, and finding the holdout again."""

import os

import numpy as np
import pytest
from helpers.dataset_files import (
    IMAGES,
    LABELS,
    encode_image,
    encode_png,
    list_samples,
    load_files,
    make_image_files,
    write_files,
)
from helpers.datasets import DIGITS, load_for_mnist_model, load_mnist, load_training_dataset

from mnistlm import InputError
from mnistlm.datasets import (
    DataOptions,
    ModelInputSpec,
    diagnostics,
    load_split,
    load_train_and_holdout,
    split_holdout,
)
from mnistlm.datasets.splits import compute_fingerprint
from mnistlm.imaging import MNIST_CONFIG


def get_model_input(dataset, with_digests=True):
    """Return what a model that was trained on `dataset` knows, with or without its run."""
    digests = dataset.description.holdout_digests if with_digests else ""
    return ModelInputSpec(dataset.preparation, dataset.classes, dataset.fingerprint, None, digests)


def reverse_file_names(directory):
    for path in list(directory.rglob("*.png")):
        path.rename(path.with_name(f"x{1000 - int(path.stem)}.png"))


def make_copies(pattern):
    """Return four different copies of each of 30 source images, in three classes."""
    return {
        f"{row % 3}/" + pattern.format(row=row, copy=copy): encode_image(
            np.roll(IMAGES[row], copy, 1)
        )
        for row in range(30)
        for copy in range(4)
    }


@pytest.fixture
def dataset(tmp_path):
    return load_files(tmp_path, make_image_files("{label}/{row}.png"))


def test_split_holdout_is_stratified_and_repeatable():
    mnist = load_mnist()
    train, holdout = split_holdout(mnist, 1000)
    assert abs(np.bincount(holdout.labels) - np.bincount(mnist.labels) / 10).max() <= 1
    assert len({image.tobytes() for part in (train, holdout) for image in part.images}) == 10_000
    np.testing.assert_array_equal(holdout.images, split_holdout(mnist, 1000)[1].images)


def test_split_holdout_leaves_one_sample_of_each_class():
    assert sorted(split_holdout(load_mnist(), 9990)[0].labels) == list(range(10))
    with pytest.raises(InputError, match="at most 9,990"):
        split_holdout(load_mnist(), 9991)


@pytest.mark.parametrize(
    "pattern",
    ["scan{row}_png.rf.{copy}f0a.png", "scan{row}_aug{copy}.png", "scan{row}_rot_{copy}_flip.png"],
)
def test_copies_of_one_source_stay_in_one_split(tmp_path, pattern):
    dataset = load_files(tmp_path, make_copies(pattern))
    splits = [*split_holdout(dataset.train, 20), dataset.test]
    sources = [{os.path.basename(path).split("_")[0] for path in split.sources} for split in splits]
    assert list(map(len, sources)) == [22, 5, 3]
    assert len(set.union(*sources)) == 30
    assert diagnostics.CopiesKeptTogether(120, 30) in dataset.diagnostics


def test_identical_rows_stay_in_one_split():
    dataset = load_training_dataset((IMAGES.repeat(3, axis=0), LABELS.repeat(3)))
    assert len(dataset.test.labels) == 27
    assert set(list_samples(dataset.test, DIGITS)).isdisjoint(list_samples(dataset.train, DIGITS))


def test_run_that_did_not_group_copies_keeps_its_split():
    images, labels = IMAGES.repeat(3, axis=0), LABELS.repeat(3)
    train, holdout = split_holdout(load_for_mnist_model((images, labels)), 27)
    model_input = ModelInputSpec(MNIST_CONFIG, DIGITS, compute_fingerprint(train, holdout))
    resumed = load_training_dataset((images, labels), model_input=model_input)
    assert resumed.fingerprint == model_input.fingerprint
    np.testing.assert_array_equal(
        load_split((images, labels), model_input)[0].images, holdout.images
    )


def test_holdout_is_found_by_content_after_renaming(tmp_path, dataset):
    reverse_file_names(tmp_path)
    train, holdout, _ = load_train_and_holdout(
        tmp_path, get_model_input(dataset), run_description=dataset.description
    )
    assert holdout.name == "held-out"
    assert list_samples(holdout, DIGITS) == list_samples(dataset.test, DIGITS)
    assert list_samples(train, DIGITS) == list_samples(dataset.train, DIGITS)


def test_grouped_holdout_is_found_without_digests(tmp_path):
    dataset = load_files(tmp_path, make_copies("scan{row}_aug{copy}.png"))
    holdout, _ = load_split(tmp_path, get_model_input(dataset, with_digests=False))
    assert holdout.sources == dataset.test.sources


def test_renamed_files_are_not_scored_as_held_out_without_digests(tmp_path, dataset):
    model_input = get_model_input(dataset, with_digests=False)
    assert load_split(tmp_path, model_input)[0].sources == dataset.test.sources
    reverse_file_names(tmp_path)
    with pytest.raises(InputError, match="has changed since"):
        load_split(tmp_path, model_input, run_description=dataset.description)
    split, split_diagnostics = load_split(tmp_path, model_input)
    assert split.name == "all"
    assert diagnostics.PossiblyOwnDataset() in split_diagnostics


@pytest.mark.parametrize("with_digests", [False, True])
def test_holdout_is_found_when_option_changes_images(tmp_path, dataset, with_digests):
    model_input = get_model_input(dataset, with_digests)
    options = DataOptions(transpose=True)
    holdout, _ = load_split(
        tmp_path, model_input, None, options, run_description=dataset.description
    )
    assert holdout.sources == dataset.test.sources


def test_edited_dataset_is_scored_on_remaining_held_out_images(tmp_path, dataset):
    os.remove(dataset.test.sources[0])
    holdout, _ = load_split(tmp_path, get_model_input(dataset))
    assert list(holdout.sources) == list(dataset.test.sources[1:])


def test_dataset_without_its_held_out_images_is_refused(tmp_path, dataset):
    for path in dataset.test.sources:
        os.remove(path)
    with pytest.raises(InputError, match="has changed since"):
        load_split(tmp_path, get_model_input(dataset), run_description=dataset.description)


def test_existing_run_tolerates_unexplained_file(tmp_path, dataset):
    write_files(tmp_path, {"stray.png": encode_png(0)})
    model_input = get_model_input(dataset)
    assert (
        load_training_dataset(tmp_path, model_input=model_input).fingerprint == dataset.fingerprint
    )
    holdout, split_diagnostics = load_split(
        tmp_path, model_input, run_description=dataset.description
    )
    assert holdout.sources == dataset.test.sources
    assert isinstance(split_diagnostics[-1], diagnostics.UnexplainedInRunData)
    with pytest.raises(InputError, match=r"stray\.png"):
        load_split(tmp_path, model_input)


def test_copies_across_given_splits_are_reported(tmp_path):
    files = make_copies("scan{row}_png.rf.{copy}f0a.png")
    files = {("test/" if ".rf.0" in name else "train/") + name: x for name, x in files.items()}
    assert diagnostics.SplitLeakage("test", 30, 30) in load_files(tmp_path, files).diagnostics
