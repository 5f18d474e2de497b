"""The forward pass of a quantized network."""

import os
import threading
from typing import NamedTuple

import numpy as np

from mnistlm.engine.compiler.integer.ir import IntegerNetworkSpec
from mnistlm.engine.compiler.integer.network import choose_block_size, compile_integer_network
from mnistlm.engine.inference_session import run_in_chunks
from mnistlm.engine.runtime.executor import Program, SingleImageProgram
from mnistlm.engine.runtime.samples import Samples


class IntegerResult(NamedTuple):
    """The outputs of a quantized network, with one row for each sample."""

    scores: np.ndarray  # float32 [sample, class]; their argmax is that of `outputs`
    outputs: np.ndarray  # int32 [sample, class], of the last layer
    rbf_inputs: np.ndarray  # int32 [sample, input] of an rbf layer; otherwise it has no columns


class IntegerSession:
    """Compiles each program on first use. It is thread-safe: calls take turns."""

    def __init__(self, spec: IntegerNetworkSpec, image_size: tuple[int, int]) -> None:
        """`image_size` is the (height, width) of the images that the session will be given."""
        self.process_id = os.getpid()  # as in `InferenceSession`
        self._lock = threading.Lock()
        self._spec = spec
        self._image_size = image_size
        self._class_count = spec.net.class_count
        self._single_program: SingleImageProgram | None = None
        self._batch_program: Program | None = None

    def predict_single(self, image: np.ndarray) -> np.ndarray:
        """Return scores [1, class] for one uint8 image, with the lowest latency."""
        with self._lock:
            if self._single_program is None:
                program = compile_integer_network(self._spec, self._image_size, block_size=1)
                self._single_program = SingleImageProgram(program)
            return self._single_program.run(image)[:, : self._class_count]

    def evaluate(self, samples: Samples, threads: int) -> IntegerResult:
        """Return each sample's scores and integer outputs."""
        net = self._spec.net
        with self._lock:
            if self._batch_program is None:
                self._batch_program = compile_integer_network(
                    self._spec, self._image_size, choose_block_size(net)
                )
            rows = run_in_chunks(self._batch_program, net, samples, threads)
        count = self._class_count
        integers = rows.view(np.int32)
        return IntegerResult(
            rows[:, :count], integers[:, count : 2 * count], integers[:, 2 * count :]
        )
