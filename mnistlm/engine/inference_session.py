"""Scores, losses and activations of a network with fixed weights."""

import os
import threading
from typing import Self

import numpy as np
from msgspec import Struct

from mnistlm.engine import abi
from mnistlm.engine.compiler.programs import Compiler, Probe
from mnistlm.engine.runtime.executor import Program, SingleImageProgram, make_step_coefficients
from mnistlm.engine.runtime.samples import Samples
from mnistlm.engine.weight_layout import Tensors
from mnistlm.spec import Net
from mnistlm.utils.progress import ProgressLogger

CHUNK_CONNECTIONS = 1 << 33  # multiply-adds between progress reports and checks for Ctrl-C
MIN_CHUNK_SIZE = 64  # samples


class ForwardResult(Struct, frozen=True):
    """The outputs of a forward pass, with one row for each sample."""

    losses: np.ndarray  # zero for a sample without a label
    predictions: np.ndarray  # class indices; for CTC, 1 if the text is misread and otherwise 0
    scores: np.ndarray  # [sample, class], higher is better; training sessions leave it empty

    @classmethod
    def from_result_rows(cls, rows: np.ndarray) -> Self:
        return cls(
            losses=rows[:, abi.RESULT_LOSS],
            predictions=rows[:, abi.RESULT_PREDICTION],
            scores=rows[:, abi.RESULT_SCORES :],
        )


def run_in_chunks(program: Program, net: Net, samples: Samples, threads: int) -> np.ndarray:
    """Return the result rows of a forward program whose prelude has run, and log the progress."""
    chunk_size = max(CHUNK_CONNECTIONS // net.connection_count, MIN_CHUNK_SIZE)
    progress = ProgressLogger("Scoring images", len(samples))
    coefficients = make_step_coefficients()
    rows = np.empty((len(samples), program.result_size), np.float32)
    for start in range(0, len(samples), chunk_size):
        chunk = slice(start, start + chunk_size)
        program.run(samples[chunk], coefficients, threads, rows[chunk], skip_prelude=True)
        progress.advance(len(rows[chunk]))
    return rows


class InferenceSession:
    """Compiles each program on first use. It is thread-safe: calls take turns."""

    def __init__(self, net: Net, tensors: Tensors, image_size: tuple[int, int]) -> None:
        """`image_size` is the (height, width) of the images that the session will be given."""
        # A forked process needs a new session, since another thread may have held the lock.
        self.process_id = os.getpid()
        self._lock = threading.Lock()
        self._compiler = Compiler(net, image_size)
        self._weights = self._compiler.layout.pack(tensors)
        self._single_program: SingleImageProgram | None = None
        self._batch_program: Program | None = None
        self._last_probe: dict[tuple[bool, tuple[str, ...]], Probe] = {}

    def predict_single(self, image: np.ndarray) -> np.ndarray:
        """Return scores [1, class] for one uint8 image, with the lowest latency."""
        with self._lock:
            if self._single_program is None:
                program = self._compiler.compile_inference(self._weights, batch_size=1)
                self._single_program = SingleImageProgram(program)
            return self._single_program.run(image)[:, abi.RESULT_SCORES :]

    def evaluate(self, samples: Samples, threads: int) -> ForwardResult:
        """Return each sample's scores and prediction, and its loss if it has a label."""
        with self._lock:
            if self._batch_program is None:
                self._batch_program = self._compiler.compile_inference(self._weights)
                self._batch_program.run_prelude()
            rows = run_in_chunks(self._batch_program, self._compiler.net, samples, threads)
        return ForwardResult.from_result_rows(rows)

    def compute_activations(
        self,
        samples: Samples,
        severity: float = 0.0,
        layers: tuple[str, ...] = (),
        threads: int = 1,
    ) -> Tensors:
        """Return the outputs [sample, channel, row, column] of `layers`, by layer name.

        The default is the input and every layer except an rbf. `severity` scales the augmentation.
        """
        augment = severity > 0
        key = augment, layers
        with self._lock:
            if key not in self._last_probe:
                probe = self._compiler.compile_activation_probe(self._weights, augment, layers)
                self._last_probe = {key: probe}
            return self._last_probe[key].run(samples, severity, threads)
