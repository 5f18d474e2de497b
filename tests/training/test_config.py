"""Adapting a spec to its data, and the warnings about a configuration."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

import mnistlm
from mnistlm import InputError
from mnistlm.imaging import MNIST_CONFIG
from mnistlm.models import Model
from mnistlm.spec import PRESETS, load_net
from mnistlm.spec.input_coverage import compute_used_pixel_mask
from mnistlm.training.config import (
    ChannelsChanged,
    InputResized,
    OutputsChanged,
    RateRescaled,
    SpecResolver,
    WindowWidened,
)
from mnistlm.training.initialization import initialize_tensors
from mnistlm.training.loop import fit
from mnistlm.training.lr_schedule import LrSchedule
from mnistlm.training.replay import DIGITS
from mnistlm.training.run_summary import check_weight_decay

DENSE_LAYERS = [{"type": "dense", "units": 10}]


def make_photo_config(size, channels=1):
    """Return the preprocessing of images that have no plain background."""
    return msgspec.structs.replace(MNIST_CONFIG, size=size, channels=channels, max_border_mean=None)


def test_preset_follows_classes_but_spec_file_does_not(small_spec_path, mnist):
    data = mnist.images[:300], np.array(["even", "odd"])[mnist.labels[:300] % 2]
    for preset in ("fast", "lenet5"):
        assert mnistlm.train(preset, data=data, epochs=1).classes == ("even", "odd")
    with pytest.raises(InputError, match=r"layer out: expected 2 outputs.*got 10"):
        mnistlm.train(small_spec_path, data=data)


def test_config_records_each_change_but_no_user_setting():
    resolver = SpecResolver("tiny", {"train.batch_size": 16, "train.weight_decay": 0})
    config = resolver.adapt(make_photo_config((32, 32), channels=3), ("a", "b", "c"))
    assert config.changes == (
        InputResized((32, 32)),
        ChannelsChanged(3),
        WindowWidened("S6", (4, 4), (4, 4)),
        OutputsChanged(3, has_new_codes=False),
        RateRescaled("train.rate", 0.0005),
    )
    assert SpecResolver("tiny").adapt(MNIST_CONFIG, DIGITS).changes == ()


def test_user_keys_include_own_spec_but_not_preset():
    settings = {"train.seed": 1}
    assert SpecResolver("fast", settings).adapt(MNIST_CONFIG, DIGITS).user_keys == {"train.seed"}
    spec = {"layers": DENSE_LAYERS, "distort": {"shift": 2}}
    config = SpecResolver(spec, settings).adapt(MNIST_CONFIG, DIGITS)
    assert config.user_keys == {"train.seed", "distort.shift"}


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"reader"}))
def test_resized_preset_reads_whole_input(preset):
    resolver = SpecResolver(preset)
    for size in [(33, 33), (34, 35), (36, 41), (38, 47), (64, 40)]:
        net = resolver.adapt(make_photo_config(size), DIGITS).net
        assert net.input_size == size
        assert compute_used_pixel_mask(net).all()


def test_tiny_preset_at_32x32_classifies_by_last_rows():
    rng = np.random.default_rng(0)
    images = rng.integers(60, 120, (300, 32, 32), dtype=np.uint8)
    labels = np.arange(300) % 2
    images[labels == 1, -2:] = 255
    model = mnistlm.train("tiny", data=(images, labels), epochs=6, distort=False, prepare="none")
    assert model.outcome.test_errors == 0


def test_train_names_pixels_that_user_spec_ignores(mnist, caplog):
    spec = {"layers": [{"type": "average-pool", "kernel": 10}, *DENSE_LAYERS]}
    mnistlm.train(spec, data=(mnist.images[:200], mnist.labels[:200]), epochs=1, distort=False)
    assert "rows 20-27 and columns 20-27" in caplog.text


def test_adamw_weight_decay_gets_warning_with_equivalent(train_small_net, caplog):
    train_small_net(settings={"train.weight_decay": 0.01, "train.rate": 0.002})
    assert "is train.weight_decay = 2e-05" in caplog.text


@pytest.mark.parametrize(
    ("settings", "expects_warning"),
    [
        ({"train.weight_decay": 0.01}, True),
        ({"train.weight_decay": 5e-4}, False),
        ({"train.weight_decay": 0.01, "train.batch_size": 60_000}, False),  # only ten steps
    ],
)
def test_weight_decay_warning_needs_fast_and_substantial_decay(settings, expects_warning):
    schedule = LrSchedule(load_net("default", settings).spec, 60_000)
    assert (check_weight_decay(schedule) is not None) == expects_warning


def test_equivalent_weight_decay_matches_adamw(mnist):
    """Blank images give the weights no gradient, so only the decay moves them."""
    torch = pytest.importorskip("torch")
    train = {"optimizer": "adam", "rate": 0.01, "schedule": "constant", "warmup": 0, "epochs": 20}
    spec = {"layers": DENSE_LAYERS, "train": train | {"weight_decay": 0.01 * 0.5}}
    net = load_net(spec, {"distort.severity": 0})
    model = Model(net, initialize_tensors(net), DIGITS, MNIST_CONFIG)
    blank = replace(mnist.take(np.arange(10)), images=np.zeros((10, 28, 28), np.uint8))
    weight = torch.tensor(model.tensors["dense1.weight"], requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    optimizer = torch.optim.AdamW([weight], lr=0.01, weight_decay=0.5)
    for _ in range(20):
        optimizer.step()
    trained = fit(model, blank, quiet=True).model
    np.testing.assert_allclose(trained.tensors["dense1.weight"], weight.detach(), rtol=1e-5)


SHIFT_ONLY = {"distort.shift": 2, "train.epochs": 1}  # a written magnitude rules out the pilot run


@pytest.fixture
def noise_images():
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (60, 28, 28), np.uint8), np.arange(60) % 2


def get_border_settings(recogniser):
    distort = recogniser.model.net.spec.distort
    return distort.border, distort.integer_shift


def test_scenes_get_reflected_borders_that_are_logged_and_saved(noise_images, tmp_path, caplog):
    caplog.set_level("INFO", "mnistlm")
    options = {"data": noise_images, "settings": SHIFT_ONLY, "out": tmp_path, "threads": 1}
    mnistlm.train("fast", **options)
    assert "reflected borders (distort.border) and whole-pixel shifts" in caplog.text
    assert get_border_settings(mnistlm.load(tmp_path)) == ("reflect", True)
    assert get_border_settings(mnistlm.train("fast", resume=True, **options)) == ("reflect", True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"distort.border": "black"}, ("black", True)),
        ({"distort.integer_shift": False}, ("reflect", False)),
        ({"input.deslant": True}, (None, True)),
        ({"distort.shift": 0.5}, ("reflect", None)),
        ({"distort.severity": 0}, (None, None)),
    ],
)
def test_settings_override_scene_augmentation(noise_images, settings, expected):
    trained = mnistlm.train("fast", data=noise_images, settings=SHIFT_ONLY | settings, threads=1)
    assert get_border_settings(trained) == expected


def test_plain_background_keeps_black_borders(mnist):
    data = mnist.images[:100], mnist.labels[:100]
    trained = mnistlm.train("fast", data=data, settings=SHIFT_ONLY, threads=1)
    assert get_border_settings(trained) == (None, None)


def test_finetuning_keeps_black_borders_of_base_model(noise_images):
    options = {"data": noise_images, "settings": SHIFT_ONLY, "threads": 1}
    base = mnistlm.train("fast", distort=False, **options)
    tuned = mnistlm.train(start_from=base, **options | {"settings": {"distort.severity": 1}})
    assert get_border_settings(tuned) == (None, None)
