"""The files of released formats, and edited or corrupted copies of model files."""

import json
import random
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from mnistlm import InputError

# Never regenerate the files in these directories.
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "format-1"
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-2")
FORMAT_3_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-3")


def write_edited_copy(source_path, target_path, edit):
    """Copy a safetensors file through `edit(header, tensors)`, leaving its checksum stale."""
    with safe_open(source_path, "numpy") as file:
        header = json.loads(file.metadata()["mnistlm"])
    tensors = load_file(source_path)
    edit(header, tensors)
    save_file(tensors, target_path, {"mnistlm": json.dumps(header)})
    return target_path


def generate_corruptions(content, count, editable_length):
    """Yield copies of `content`: every fifth truncated, the others with one early byte changed."""
    rng = random.Random(0)
    for index in range(count):
        if index % 5 == 0:
            yield content[: rng.randrange(len(content))]
        else:
            corrupted = bytearray(content)
            corrupted[rng.randrange(editable_length)] = rng.choice(b'0189-"{]\x00\x7f\xff')
            yield bytes(corrupted)


def count_loadable_files(contents, path, load):
    """Count the contents that `load` accepts. Each must then predict, or raise InputError."""
    count = 0
    for content in contents:
        path.write_bytes(content)
        try:
            model = load(path)
        except InputError:
            continue
        blank_images = np.zeros((2, *model.preparation.shape), np.uint8)
        assert len(model.predict_scores(blank_images, 1)) == 2
        count += 1
    return count
