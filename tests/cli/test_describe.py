"""`mnistlm describe`."""

from pathlib import Path

import numpy as np
from PIL import Image

import mnistlm


def test_toml_output_is_a_valid_spec(run_cli):
    Path("mine.toml").write_text(run_cli("describe", "lenet5", "--toml").stdout, "utf-8")
    assert run_cli.json("describe", "mine.toml")["connections"] == 340_908


def test_samples_option_draws_augmentations(run_cli, digits_npz_path):
    result = run_cli("describe", "lenet5", "--samples", "sheet.png", "--data", digits_npz_path)
    assert "X...XXX..XXXX.XX" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert np.ptp(np.asarray(Image.open("sheet.png"))) == 255


def test_json_output_equals_the_python_result(run_cli, trained_run_directory):
    values = run_cli.json("describe", trained_run_directory)
    description = mnistlm.describe(trained_run_directory).to_json()
    assert values.keys() == description.keys()
    assert values["nonzero_parameters"] == description["nonzero_parameters"]


def test_unused_input_pixels_are_named(run_cli):
    Path("net.toml").write_text(
        """
        input = { size = 32 }
        layers = [
          { type = "conv", maps = 2, kernel = 4, stride = 4 },
          { type = "max-pool", kernel = 3 },
          { type = "dense", units = 10 },
        ]
        """
    )
    assert "pixels" in run_cli("describe", "net.toml").stderr
    assert run_cli.json("describe", "net.toml")["unused_pixels"]["count"] == 32**2 - 24**2
    assert not run_cli("describe", "lenet5").stderr
