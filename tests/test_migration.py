"""Specs, models and checkpoints of every released format keep opening."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers.model_files import (
    FORMAT_1_DIRECTORY,
    FORMAT_2_DIRECTORY,
    FORMAT_3_DIRECTORY,
    write_edited_copy,
)

import mnistlm
from mnistlm import InputError
from mnistlm.imaging import MNIST_CONFIG
from mnistlm.models import load_model, save_model
from mnistlm.spec import load_net
from mnistlm.training.checkpoint import load_checkpoint

FORMAT_1_RUNS = [FORMAT_1_DIRECTORY, FORMAT_1_DIRECTORY / "normalised"]
OLD_SPEC = {
    "layers": [{"type": "dense", "units": 10}],
    "hessian": {"centre": False, "max_step": 0.01},
}


def tint_red(images):
    return np.stack([images, images // 2, images // 4], axis=3)


def assert_recorded_scores(scores, directory):
    expected = json.loads((directory / "scores.json").read_text())
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def assert_run_resumes(directory, data, tmp_path):
    run_directory = shutil.copytree(directory, tmp_path / "run")
    outcome = mnistlm.train(out=run_directory, resume=True, data=data).outcome
    assert len(outcome.history) == 20
    assert outcome.test_errors < 40


@pytest.mark.parametrize("directory", FORMAT_1_RUNS, ids=lambda path: path.name)
def test_format_1_model_gives_recorded_scores(directory, mnist):
    assert_recorded_scores(mnistlm.load(directory).predict(mnist.images[:5]).scores, directory)


@pytest.mark.parametrize("directory", FORMAT_1_RUNS, ids=lambda path: path.name)
def test_format_1_run_resumes(directory, mnist, tmp_path):
    assert load_checkpoint(directory / "checkpoint.safetensors").interrupted
    assert_run_resumes(directory, (mnist.images[:1000], mnist.labels[:1000]), tmp_path)


def test_format_1_mnist_form_migrates_to_mnist_config(tmp_path):
    def set_mnist_form(header, tensors):
        header["form"].update(
            box=[20, 20],
            centre=[14, 14],
            by_mass=True,
            stroke=2.6,
            low=[250, 6, 0, 13.4, 13.4, 21],
            high=[255, 102, 9, 14.6, 14.6, 87],
        )

    source_path = FORMAT_1_DIRECTORY / "model.safetensors"
    path = write_edited_copy(source_path, tmp_path / "m.safetensors", set_mnist_form)
    assert load_model(path, allow_edited=True).preparation == MNIST_CONFIG


@pytest.mark.parametrize("name", ["graph", "quantized"])
def test_format_2_model_gives_recorded_scores(name, mnist):
    directory = FORMAT_2_DIRECTORY / name
    scores = mnistlm.load(directory).predict(tint_red(mnist.images[:5])).scores
    assert_recorded_scores(scores, directory)


def test_format_2_ctc_model_gives_recorded_scores(mnist):
    directory = FORMAT_2_DIRECTORY / "strings"
    line = np.hstack(mnist.images[:3, 6:22, 6:22])
    (scores,) = load_model(directory).sliding_window_session.predict_frames([line], 1)
    assert_recorded_scores(scores, directory)


def test_format_2_run_resumes(mnist, tmp_path):
    data = tint_red(mnist.images[:1000]), mnist.labels[:1000]
    assert_run_resumes(FORMAT_2_DIRECTORY / "graph", data, tmp_path)


@pytest.mark.parametrize("name", ["graph", "quantized"])
def test_format_3_model_gives_recorded_scores(name, mnist):
    directory = FORMAT_3_DIRECTORY / name
    assert_recorded_scores(mnistlm.load(directory).predict(mnist.images[:5]).scores, directory)


def test_format_3_run_resumes(mnist, tmp_path):
    data = mnist.images[:1000], mnist.labels[:1000]
    assert_run_resumes(FORMAT_3_DIRECTORY / "graph", data, tmp_path)


@pytest.mark.parametrize(
    "directory",
    [*FORMAT_1_RUNS, FORMAT_2_DIRECTORY / "graph", FORMAT_2_DIRECTORY / "strings"],
    ids=lambda path: path.name,
)
def test_released_spec_file_has_its_models_layers(directory):
    assert load_net(directory / "spec.toml").spec.layers == load_model(directory).net.spec.layers


def test_stored_hessian_keys_move_to_train():
    spec = load_net(OLD_SPEC).spec
    assert not spec.uses_centering
    assert spec.max_step == 0.01


def test_stored_hessian_keys_apply_only_to_diagonal_lm():
    assert load_net(OLD_SPEC, {"train.optimizer": "sgd"}).spec.max_step == 0


def test_setting_overrides_migrated_key():
    assert load_net(OLD_SPEC, {"train.max_step": 0.5}).spec.max_step == 0.5


def test_run_without_checkpoint_resumes_with_old_hessian_setting(tmp_path, mnist):
    settings = {"hessian.max_step": 0.5, "hessian.centre": True, "train.epochs": 1}
    request = {"origin": {}, "spec": "fast", "settings": settings}
    (tmp_path / "run.json").write_text(json.dumps(request, indent=1))
    data = mnist.images[:40], mnist.labels[:40]
    model = mnistlm.train(data=data, out=tmp_path, resume=True, threads=1)
    assert model.model.net.spec.max_step == 0.5


def test_old_hessian_key_is_rejected_as_setting():
    with pytest.raises(InputError, match="unknown key 'max_step'"):
        load_net("fast", {"hessian.max_step": 0})


def test_format_2_imported_model_has_no_augmentation(tmp_path):
    source_path = FORMAT_2_DIRECTORY / "graph" / "model.safetensors"
    assert load_model(source_path).net.spec.distort.severity > 0
    path = write_edited_copy(
        source_path, tmp_path / "m.safetensors", lambda header, tensors: header.pop("trained_on")
    )
    assert load_model(path, allow_edited=True).net.spec.distort.severity == 0


def test_format_1_model_resaved_as_format_2_keeps_augmentation(tmp_path):
    def mark_as_format_1(header, tensors):
        del header["trained_on"]
        header["spec"]["train"].update(balance=False, precision="float32")

    source_path = FORMAT_2_DIRECTORY / "graph" / "model.safetensors"
    path = write_edited_copy(source_path, tmp_path / "m.safetensors", mark_as_format_1)
    assert load_model(path, allow_edited=True).net.spec.distort.severity > 0


def test_current_model_without_fingerprint_keeps_augmentation(tmp_path):
    model = replace(load_model(FORMAT_2_DIRECTORY / "graph"), dataset_fingerprint=None)
    save_model(model, tmp_path / "model.safetensors")
    assert load_model(tmp_path).net.spec == model.net.spec
