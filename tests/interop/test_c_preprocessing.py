"""The exported preprocessing function, against the Python preprocessing that training uses."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers.c_runner import SANITIZER_FLAGS, STRICT_C_FLAGS, skip_without_tools, write_c_files
from helpers.compressed_models import make_pruned_model

import mnistlm
from mnistlm.imaging import PreprocessConfig
from mnistlm.imaging.preprocess import preprocess_images

SIZE = 28, 28
CROP_SIZES = [(1, 1), (1, 9), (7, 1), SIZE, (28, 90), (13, 17), (56, 56), (301, 203), (40, 4096)]
ROW_PADDING_BYTES = 5
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "net.h"

int main(void) {
    static const uint8_t test_crop[] = NET_TEST_CROP;
    static const int32_t test_scores[] = NET_TEST_SCORES;
    uint8_t pixels[NET_ROWS * NET_COLUMNS * NET_CHANNELS];
    int32_t scores[NET_CLASSES], size[3];
    if (net_preprocess(test_crop, 0, 1, 1, pixels) != -1) return 1;
    net_preprocess(
        test_crop, NET_TEST_WIDTH, NET_TEST_HEIGHT, NET_TEST_WIDTH * NET_CHANNELS, pixels);
    net_scores(pixels, scores);
    for (int i = 0; i < NET_CLASSES; i++) if (scores[i] != test_scores[i]) return 2;
    while (fread(size, sizeof size, 1, stdin) == 1) {
        size_t byte_count = (size_t)(size[1] * size[2]);
        uint8_t *crop = malloc(byte_count);
        if (fread(crop, byte_count, 1, stdin) != 1) return 3;
        if (net_preprocess(crop, size[0], size[1], size[2], pixels)) return 4;
        fwrite(pixels, sizeof pixels, 1, stdout);
        free(crop);
    }
    return 0;
}
"""


@skip_without_tools("gcc")
@pytest.mark.parametrize(
    "config",
    [
        PreprocessConfig(SIZE, SIZE, SIZE, mode="fit", channels=3),
        PreprocessConfig(SIZE, SIZE, (25, 14), mode="fit", inverted=True),
        PreprocessConfig(SIZE, SIZE, SIZE, mode="fit", max_border_mean=9),
        PreprocessConfig(SIZE, SIZE, SIZE, channels=3, inverted=True, max_border_mean=400 / 3),
    ],
)
def test_c_preprocessing_equals_python_and_passes_its_test_vector(config, tmp_path):
    layers = [{"type": "conv", "maps": 2, "kernel": 4, "stride": 4}, {"type": "dense", "units": 3}]
    model = make_pruned_model({"input": {"channels": config.channels}, "layers": layers}, 1, 8)
    write_c_files(replace(model, preparation=config), tmp_path, "net")
    (tmp_path / "main.c").write_text(MAIN)
    command = ["gcc", *STRICT_C_FLAGS, *SANITIZER_FLAGS, "main.c", "net.c", "-o", "net"]
    subprocess.run(command, cwd=tmp_path, check=True)
    rng = np.random.default_rng(0)
    stdin, expected = b"", []
    for height, width in CROP_SIZES:
        for low, high in (0, 256), (20, 90), (150, 256):
            crop = rng.integers(low, high, (height, width, *config.shape[2:]), np.uint8)
            rows = np.pad(crop.reshape(height, -1), [(0, 0), (0, ROW_PADDING_BYTES)])
            stdin += np.int32([width, height, rows.shape[1]]).tobytes() + rows.tobytes()
            expected.append(preprocess_images(crop[None], config).images[0])
    stdout = subprocess.check_output([tmp_path / "net"], input=stdin)
    actual = np.frombuffer(stdout, np.uint8).reshape(-1, *config.shape)
    np.testing.assert_array_equal(actual, expected)


def test_export_warns_only_if_model_needs_cleaning(trained_run_directory, tmp_path, caplog):
    mnistlm.Recogniser(make_pruned_model("mlp", 1)).export(tmp_path / "plain.c")
    assert not caplog.records
    mnistlm.load(trained_run_directory).export(tmp_path / "digits.c")
    assert "--prepare fit" in caplog.text
