"""C export: the compiled code's scores, its resources, and which files it may replace."""

import runpy
import subprocess
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from helpers.c_runner import (
    STRICT_C_FLAGS,
    WARNING_FLAGS,
    run_in_c,
    skip_without_tools,
    write_c_files,
)
from helpers.compressed_models import (
    make_pruned_model,
    make_random_model,
    make_random_quantized_model,
    rename_classes_and_output_layer,
)

import mnistlm
from mnistlm import Recogniser
from mnistlm.errors import InputError
from mnistlm.interop.c_export import arithmetic, elementwise, generate_c_files, steps
from mnistlm.models import operations
from mnistlm.spec.layers import LAYER_TYPES
from mnistlm.spec.values import Activation

SEEDS = range(28)
IMAGES = np.random.default_rng(0).integers(0, 256, (8, 28, 28), np.uint8)
SEPARABLE_SPEC = {
    "activation": "relu",
    "layers": [
        {"type": "conv", "maps": 7, "kernel": 5, "stride": 2},
        {"name": "depthwise", "type": "conv", "maps": 7, "kernel": 3, "padding": 1},
        {"type": "conv", "maps": 13, "kernel": 1},
        {"type": "max-pool", "kernel": 2},
        {"type": "dense", "units": 9},
        {"type": "dense", "units": 4},
    ],
}
requires_qemu = skip_without_tools("arm-none-eabi-gcc", "qemu-system-arm")


def run_on_board(*arguments):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "cortex_m.py"))
    return script["run_on_board"](*arguments)


def test_c_export_covers_every_operation_and_activation():
    kinds = {"matrix", *steps.POOLING_KINDS, *elementwise.KERNEL_GENERATORS}
    assert kinds == set(get_args(operations.OperationKind))
    assert arithmetic.FLOAT_ACTIVATIONS.keys() == set(get_args(Activation))


def test_random_models_cover_every_layer_type():
    nodes = [node for seed in SEEDS for node in make_random_model(seed)[0].net.nodes]
    assert {node.layer_type for node in nodes} == set(LAYER_TYPES)


@skip_without_tools("gcc")
def test_float_c_matches_reference_scores(tmp_path):
    models, problems = zip(*map(make_random_model, SEEDS), strict=True)
    results = run_in_c(models, [problem.images[:5] for problem in problems], tmp_path)
    for problem, (labels, scores) in zip(problems, results, strict=True):
        expected = list(map(problem.reference.compute_scores, problem.images[:5]))
        np.testing.assert_allclose(scores, expected, 1e-4, 1e-5)
        np.testing.assert_array_equal(labels, scores.argmax(axis=1))


@skip_without_tools("gcc")
def test_integer_c_equals_model_scores(tmp_path):
    models, problems = zip(*map(make_random_quantized_model, SEEDS), strict=True)
    batches = [np.concatenate([each.images[:6], 255 - each.images[:6] // 4]) for each in problems]
    results = run_in_c(models, batches, tmp_path)
    for model, images, (labels, scores) in zip(models, batches, results, strict=True):
        np.testing.assert_array_equal(scores, model.predict_integer_scores(images, 1))
        np.testing.assert_array_equal(labels, model.predict_scores(images, 1).argmax(axis=1))
        assert "float" not in generate_c_files(model, "net").source


@skip_without_tools("gcc")
def test_dense_sparse_and_depthwise_kernels_equal_model_scores(tmp_path):
    cases = [(1, 8), (1, 2), (0.15, 8), (0.05, 4), (1, None), (0.1, None)]
    models = [make_pruned_model(SEPARABLE_SPEC, density, bits) for density, bits in cases]
    assert "gaps" in generate_c_files(models[2], "net").source
    results = run_in_c(models, [IMAGES] * len(models), tmp_path)
    for (_, bits), model, (_, scores) in zip(cases, models, results, strict=True):
        if bits:
            np.testing.assert_array_equal(scores, model.predict_integer_scores(IMAGES, 1))
        else:
            np.testing.assert_allclose(scores, model.predict_scores(IMAGES, 1), 1e-4, 1e-5)


@skip_without_tools("gcc", "nm")
@pytest.mark.parametrize("bits", [None, 4])
def test_object_file_has_no_dependencies_and_reported_sizes(tmp_path, bits):
    model = make_pruned_model("tiny", 1, bits)
    files = write_c_files(model, tmp_path, "digits")

    def run_command(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    flags = ["-O2", "-ffreestanding", "-fno-stack-protector"]
    run_command("gcc", *STRICT_C_FLAGS, *flags, "-c", "digits.c")
    assert run_command("nm", "--undefined-only", "digits.o") == ""
    symbols = [line.split() for line in run_command("nm", "-S", "digits.o").splitlines()]
    sizes = {kind: sum(int(row[1], 16) for row in symbols if row[2:3] == [kind]) for kind in "rb"}
    assert sizes["r"] == files.constant_bytes
    assert sizes["b"] + 4 * len(model.classes) == files.ram_bytes
    assert f"{sizes['b']:,} bytes of workspace" in " ".join(files.header.replace("*", "").split())


def test_tiny_at_4_bits_fits_its_budget():
    files = generate_c_files(make_pruned_model("tiny", 1, 4), "net")
    assert files.constant_bytes <= 6000
    assert files.ram_bytes <= 3750  # which leaves 250 of 4,000 bytes for the stack


def test_heavily_pruned_model_stores_only_nonzero_weights():
    dense, pruned = (make_pruned_model("default", density, 8) for density in (1, 0.05))
    pruned_bytes = generate_c_files(pruned, "net").constant_bytes
    assert pruned_bytes < 0.15 * generate_c_files(dense, "net").constant_bytes


@skip_without_tools("g++")
@pytest.mark.parametrize("bits", [None, 4])
def test_source_compiles_as_cpp_without_static_workspace(tmp_path, bits):
    write_c_files(make_pruned_model(SEPARABLE_SPEC, 1, bits), tmp_path, "net")
    command = ["g++", "-xc++", "-std=c++11", *WARNING_FLAGS, "-DNET_NO_STATIC_WORKSPACE"]
    subprocess.run([*command, "-c", "net.c"], cwd=tmp_path, check=True)
    symbols = subprocess.check_output(["nm", "net.o"], cwd=tmp_path, text=True)
    assert " T net_classify_in\n" in symbols
    assert " b " not in symbols


@skip_without_tools("avr-gcc")
def test_constants_stay_in_flash_on_avr(tmp_path):
    write_c_files(make_pruned_model("tiny", 1, 4), tmp_path, "net")
    main = '#include "net.h"\nuint8_t pixels[784];\nint main(void) { return net_classify(pixels); }'
    (tmp_path / "main.c").write_text(main)
    command = "avr-gcc -mmcu=atmega2560 -std=c99 -Os -Wall -Wextra -Werror main.c net.c -o net"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    sizes = subprocess.check_output(["avr-size", "net"], cwd=tmp_path, text=True)
    _, data_bytes, _ = map(int, sizes.splitlines()[1].split()[:3])
    assert data_bytes == 0


@skip_without_tools("gcc")
@pytest.mark.parametrize("stem", ["7 up", 'a"b', "*é??-", "run_layer1"])
def test_users_names_stay_text(trained_run_directory, tmp_path, stem):
    names = ('"};', "*/ #error", "??/", "a\\", "two\nlines", "é数", "%s", "\x01" + "7", "", "'")
    model = mnistlm.load(trained_run_directory).model
    model = rename_classes_and_output_layer(model, names, "*/ /* ??/ \\")
    summary = Recogniser(model).export(tmp_path / f"{stem}.c")
    macro = summary["function"].removesuffix("classify").upper() + "CLASS_NAMES"
    (tmp_path / "net.h").write_text((tmp_path / f"{stem}.h").read_text())
    (tmp_path / "main.c").write_text(f"""#include <stdio.h>
        #include "net.h"
        static const char *const names[] = {macro};
        int main(void) {{
            static const uint8_t blank[28 * 28];
            for (int i = 0; i < 10; i++) printf("%s|", names[i]);
            return {summary["function"]}(blank) > 9;
        }}\n""")
    command = ["gcc", *STRICT_C_FLAGS, "main.c", summary["file"], "-o", "net"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "net"]).decode() == "|".join(names) + "|"


def test_export_replaces_only_generated_files(trained_run_directory, tmp_path):
    model = mnistlm.load(trained_run_directory)
    assert model.export(tmp_path / "net.c") == model.export(tmp_path / "net.c")
    for name in "main.c", "main.h":
        (tmp_path / name).write_text("int handwritten;")
        with pytest.raises(InputError, match=name):
            model.export(tmp_path / "main.c")
        assert [path.read_text() for path in tmp_path.glob("main.*")] == ["int handwritten;"]
        (tmp_path / name).unlink()


def test_export_rejects_unknown_suffix_and_ensemble(trained_run_directory, tmp_path):
    with pytest.raises(InputError, match=r"must end in \.onnx"):
        mnistlm.load(trained_run_directory).export(tmp_path / "net.h")
    with pytest.raises(InputError, match=r"committee|ensemble"):
        mnistlm.load(trained_run_directory, trained_run_directory).export(tmp_path / "net.c")


@requires_qemu
@pytest.mark.parametrize(
    ("board", "optimization", "bits"),
    [("mps2-an386", "2", 8), ("mps2-an386", "s", 4), ("mps2-an386", "3", 2), ("microbit", "s", 4)],
)
def test_cortex_m_equals_model_scores(board, optimization, bits):
    model = make_pruned_model(SEPARABLE_SPEC, 1, bits)
    result = run_on_board(model, IMAGES, board, optimization)
    np.testing.assert_array_equal(result.scores, model.predict_integer_scores(IMAGES, 1))


@requires_qemu
def test_pruning_does_not_add_instructions_and_estimate_is_close():
    models = [make_pruned_model("tiny", density, 8) for density in (1, 0.5, 0.25, 0.05)]
    dense, *pruned = (run_on_board(model, IMAGES[:1], "mps2-an386", "2") for model in models)
    for result in dense, *pruned:
        assert result.instruction_count <= 1.01 * dense.instruction_count
        assert result.instruction_estimate == pytest.approx(result.instruction_count, rel=0.25)
