"""Finding wrong labels."""

import csv

import numpy as np
import pytest
from helpers.datasets import write_class_directories
from PIL import Image

import mnistlm
from mnistlm.training.label_audit import assign_stratified_folds


def corrupt_labels(labels, count):
    """Return a copy with `count` wrong labels, and the set of their indices."""
    rng = np.random.default_rng(0)
    indices = rng.choice(len(labels), count, replace=False)
    corrupted = labels.copy()
    corrupted[indices] = (labels[indices] + rng.integers(1, 10, count)) % 10
    return corrupted, set(indices.tolist())


def test_audit_lists_and_draws_mislabeled_files(run_cli_subprocess, mnist, tmp_path):
    labels, corrupted_indices = corrupt_labels(mnist.labels[:1000], 20)
    write_class_directories(tmp_path / "set", mnist.images[:1000], labels)
    result = run_cli_subprocess.json("audit", "--data", "set", "--csv", "suspects.csv")
    paths = [suspect["source"].replace("\\", "/") for suspect in result["suspects"]]
    corrupted_paths = {f"set/{labels[index]}/{index}.png" for index in corrupted_indices}
    assert result["patterns"] == 1000
    assert len(corrupted_paths & set(paths[:30])) >= 18
    with (tmp_path / "suspects.csv").open() as file:
        csv_labels = [row["label"] for row in csv.DictReader(file)]
    assert csv_labels == [path.split("/")[1] for path in paths]
    assert Image.open(tmp_path / "audit.png").height > 500
    (tmp_path / "mine.csv").write_text("notes")
    process = run_cli_subprocess("audit", "--data", "set", "--csv", "mine.csv", status=2)
    assert "it exists" in process.stderr


def test_audit_indexes_arrays_within_their_splits(mnist):
    images = mnist.images[:500]
    labels, corrupted_indices = corrupt_labels(mnist.labels[:500], 6)
    options = {"folds": 3, "settings": {"train.epochs": 10, "hessian.patterns": 50}}
    audit = mnistlm.audit((images, labels), **options)
    indices = [suspect.index for suspect in audit.suspects]
    assert len(corrupted_indices & set(indices[:12])) >= 5
    assert [suspect.label for suspect in audit.suspects] == list(map(str, labels[indices]))
    np.testing.assert_array_equal(audit.images, images[indices])
    splits = (images[:300], labels[:300]), (images[300:], labels[300:])
    offsets = {"train": 0, "test": 300}
    suspects = mnistlm.audit(splits, **options).suspects
    assert [offsets[suspect.split] + suspect.index for suspect in suspects] == indices


def test_audit_rejects_single_fold(mnist):
    with pytest.raises(mnistlm.InputError, match="folds must be between 2 and 50, got 1"):
        mnistlm.audit((mnist.images[:50], mnist.labels[:50]), folds=1)


def test_folds_divide_each_class_evenly():
    labels = np.random.default_rng(0).integers(0, 7, 200)
    counts = np.bincount(labels * 5 + assign_stratified_folds(labels, 5, 0)).reshape(7, 5)
    assert np.ptp(counts, axis=1).max() == 1
    assert np.ptp(counts.sum(axis=0)) == 0
