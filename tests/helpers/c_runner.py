"""Compiles exported C and runs it on the host."""

import shutil
import subprocess

import numpy as np
import pytest

from mnistlm.interop.c_export import generate_c_files
from mnistlm.models.quantized import QuantizedModel

WARNING_FLAGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
STRICT_C_FLAGS = ["-std=c99", *WARNING_FLAGS]
SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def skip_without_tools(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def write_c_files(model, directory, name):
    files = generate_c_files(model, name)
    (directory / f"{name}.c").write_text(files.source)
    (directory / f"{name}.h").write_text(files.header)
    return files


def run_in_c(models, image_batches, directory):
    """Return each model's labels and scores for its images, all computed by one program.

    The scores come from a caller's workspace that is filled with garbage.
    """
    names = [f"net{number}" for number in range(len(models))]
    dtypes = ["int32" if isinstance(model, QuantizedModel) else "float32" for model in models]
    includes = ["#include <stdio.h>", "#include <string.h>"]
    loops = []
    for name, model, dtype, images in zip(names, models, dtypes, image_batches, strict=True):
        write_c_files(model, directory, name)
        includes.append(f'#include "{name}.h"')
        macro = name.upper()
        c_type = "int32_t" if dtype == "int32" else "float"
        loops.append(f"""
            for (int i = 0; i < {len(images)}; i++) {{
                uint8_t pixels[{macro}_ROWS * {macro}_COLUMNS * {macro}_CHANNELS];
                {c_type} row[1 + {macro}_CLASSES];
                {name}_workspace workspace;
                memset(&workspace, 0xff, sizeof workspace);
                if (fread(pixels, sizeof pixels, 1, stdin) != 1) return 1;
                row[0] = ({c_type}){name}_classify(pixels);
                {name}_scores_in(pixels, row + 1, &workspace);
                fwrite(row, sizeof row, 1, stdout);
            }}""")
    main = "\n".join([*includes, "int main(void) {", *loops, "return 0; }\n"])
    (directory / "main.c").write_text(main)
    sources = ["main.c", *(f"{name}.c" for name in names)]
    command = ["gcc", *STRICT_C_FLAGS, *SANITIZER_FLAGS, *sources, "-o", "net"]
    subprocess.run(command, cwd=directory, check=True)
    stdin = b"".join(images.tobytes() for images in image_batches)
    stdout = subprocess.check_output([directory / "net"], input=stdin)
    results = []
    offset = 0
    for model, dtype, images in zip(models, dtypes, image_batches, strict=True):
        value_count = len(images) * (1 + len(model.classes))
        rows = np.frombuffer(stdout, dtype, value_count, offset).reshape(len(images), -1)
        offset += rows.nbytes
        results.append((rows[:, 0], rows[:, 1:]))
    return results
