"""Instruction counts of the exported C on QEMU's Cortex-M4. The weights are random."""

from dataclasses import replace

import numpy as np
from cortex_m import run_on_board

from bench.nets import MAX_POOL, OUTPUT_LAYER, build_ds_cnn, make_conv, make_dense
from bench.tables import print_header, print_row
from bench.timing import create_benchmark_model
from mnistlm.compression.calibration import CalibrationData
from mnistlm.compression.quantization import quantize_model, validate_bits
from mnistlm.spec import Net, load_net

CALIBRATION_IMAGE_COUNT = 16


def build_meter_net() -> Net:
    """A network that reads a water meter's digit wheels."""
    layers = [*[make_conv(32, 3, padding=1), MAX_POOL] * 3, make_dense(256)]
    layers.append(OUTPUT_LAYER | {"units": 11})
    return load_net({"input": {"size": [32, 20], "channels": 3}, "layers": layers})


def build_resnet8() -> Net:
    """MLPerf Tiny's image classification network."""
    layers = [make_conv(16, 3, padding="same", name="block0")]
    for index, (channels, stride) in enumerate([(16, 1), (32, 2), (64, 2)]):
        shortcut = f"block{index}"
        branch = f"branch{index}"
        layers.append(make_conv(channels, 3, padding="same", stride=stride))
        layers.append(make_conv(channels, 3, padding="same", name=branch, activation="linear"))
        if stride > 1:
            keys = {"input": shortcut, "name": f"projection{index}", "activation": "linear"}
            layers.append(make_conv(channels, 1, stride=stride, **keys))
            shortcut = keys["name"]
        merge = {"type": "add", "inputs": [branch, shortcut], "activation": "relu"}
        layers.append(merge | {"name": f"block{index + 1}"})
    layers += [{"type": "global-average-pool"}, OUTPUT_LAYER]
    return load_net({"input": {"size": 32, "channels": 3}, "layers": layers})


def benchmark_firmware() -> None:
    """Print millions of instructions for one image, with the code size and RAM at -Os."""
    tiny = load_net("tiny", {"input.channels": 3})
    cases = [  # title, network, bits, fraction of nonzero weights
        ("`tiny` on 28×28×3", tiny, 8, 1),
        ("The same at 4 bits", tiny, 4, 1),
        ("The same, 50% pruned", tiny, 8, 0.5),
        ("The same, 90% pruned", tiny, 8, 0.1),
        ("Meter", build_meter_net(), 8, 1),
        ("DS-CNN", build_ds_cnn(), 8, 1),
        ("ResNet-8", build_resnet8(), 8, 1),
    ]
    print_header(["net", "`-Os`", "`-O2`", "estimate", "code, bytes", "RAM, bytes"])
    for title, net, bits, density in cases:
        rng = np.random.default_rng(0)
        model = create_benchmark_model(net)
        tensors = {
            name: tensor * (rng.random(tensor.shape) < density)
            for name, tensor in model.tensors.items()
        }
        shape = (CALIBRATION_IMAGE_COUNT, *model.preparation.shape)
        images = rng.integers(0, 256, shape, np.uint8)
        calibration = CalibrationData(images, 0, 1)
        model = quantize_model(replace(model, tensors=tensors), validate_bits(bits), calibration)
        small, fast = (run_on_board(model, images[:2], optimization=level) for level in "s2")
        for result in small, fast:
            np.testing.assert_array_equal(
                result.scores, model.predict_integer_scores(images[:2], 1)
            )
        counts = small.instruction_count, fast.instruction_count, fast.instruction_estimate
        sizes = small.section_bytes[".text"], small.section_bytes[".bss"]
        print_row(title, *(f"{n / 1e6:.2f}" for n in counts), *(f"{size:,}" for size in sizes))
