"""Inference latency against ONNX Runtime and OpenVINO."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import openvino

from bench.nets import get_named_net
from bench.tables import print_header, print_row
from bench.timing import THREAD_COUNT, create_benchmark_model, load_digits, measure_best_call_rates
from mnistlm import Recogniser
from mnistlm.interop.onnx_export import serialize_onnx

NET_NAMES = ("strided", "lenet", "default", "best", "keras", "vgg", "resnet")
PEER_CONFIGS = {  # by image count: the (thread count, batch size) at which each peer is tried
    1: [(1, 1), (THREAD_COUNT, 1)],
    1024: [(THREAD_COUNT, 1024), (THREAD_COUNT, 64)],
}


def benchmark_inference() -> None:
    """Print microseconds per image, for mnistlm and for the fastest configuration of any peer."""
    titles = ["net", "images a call", "mnistlm, µs an image", "fastest peer", "its µs", "ratio"]
    print_header(titles, (0, 3))
    for name in NET_NAMES:
        net = get_named_net(name)
        recogniser = Recogniser(create_benchmark_model(net), THREAD_COUNT)
        for image_count in PEER_CONFIGS:
            images = load_digits(net).images[:image_count]
            channels_last = images.reshape(*images.shape[:3], -1)
            pixels = np.moveaxis(channels_last, 3, 1).astype(np.float32, "C")
            peer_calls = dict(_create_peer_calls(serialize_onnx(recogniser.model), pixels))
            calls = {"mnistlm": partial(recogniser.predict, images), **peer_calls}
            rates = measure_best_call_rates(calls)
            fastest_call = max(peer_calls, key=rates.__getitem__)
            peer = fastest_call.partition(",")[0]
            latency = 1e6 / image_count / rates["mnistlm"]
            peer_latency = 1e6 / image_count / rates[fastest_call]
            ratio = f"{peer_latency / latency:.2f}"
            print_row(name, image_count, f"{latency:.1f}", peer, f"{peer_latency:.1f}", ratio)


def _create_peer_calls(
    onnx_model: bytes, pixels: np.ndarray
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield ("runtime, threads, batch size", function) for scoring `pixels` [N, C, H, W].

    OpenVINO selects bfloat16 by itself where the CPU has it.
    """
    for thread_count, batch_size in PEER_CONFIGS[len(pixels)]:
        batches = np.split(pixels, len(pixels) // batch_size)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        session = onnxruntime.InferenceSession(onnx_model, options)
        core = openvino.Core()
        graph = core.read_model(onnx_model)
        graph.reshape(list(batches[0].shape))
        compiled = core.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": thread_count})
        runtimes = {
            "ONNX Runtime": partial(session.run, None),
            "OpenVINO": partial(compiled.create_infer_request().infer, share_inputs=True),
        }
        for name, infer in runtimes.items():
            yield f"{name}, {thread_count}, {batch_size}", partial(_infer_batches, infer, batches)


def _infer_batches(infer: Callable[[dict], Any], batches: list[np.ndarray]) -> None:
    for batch in batches:
        infer({"pixels": batch})
