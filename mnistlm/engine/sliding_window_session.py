"""Inference with a CTC network on text lines of any width."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mnistlm.engine.inference_session import InferenceSession
from mnistlm.engine.runtime.samples import Samples
from mnistlm.engine.weight_layout import Tensors
from mnistlm.spec import Net

WINDOW_WIDTHS = 96, 128, 160, 192, 256, 384, 512, 768, 1024  # pixels; each has its own programs
MIN_BATCHED_WINDOWS = 64  # of one width; fewer are faster one at a time


class _Window(NamedTuple):
    line_index: int
    first_column: int  # in pixels
    used_frames: slice


class SlidingWindowSession:
    """Pads each line to the next of WINDOW_WIDTHS, or covers it with overlapping windows.

    A frame is one column of the network's output. A line's frames do not depend on other lines.
    """

    def __init__(self, net: Net, tensors: Tensors) -> None:
        self.process_id = os.getpid()  # see `InferenceSession`
        self._net = net
        self._tensors = tensors
        self._field = net.receptive_fields[net.nodes[-1].name]
        self._sessions_by_width: dict[int, InferenceSession] = {}

    def get_frame_center(self, frame: float) -> float:
        """Return the pixel column at the center of the receptive field of `frame`."""
        return frame * self._field.stride + (self._field.first + self._field.last) / 2

    def get_padded_width(self, width: int) -> int:
        """Return the width of the window, or windows, for a line of `width` pixels."""
        min_width = max(width, self._field.last - self._field.first + 1)
        return next((padded for padded in WINDOW_WIDTHS if padded >= min_width), WINDOW_WIDTHS[-1])

    def predict_frames(self, lines: Sequence[np.ndarray], threads: int) -> list[np.ndarray]:
        """Return probabilities [frame, class and then blank] for each line.

        A line is uint8 [row, column], with the height of the network's input.
        """
        windows_by_width: dict[int, list[_Window]] = defaultdict(list)
        for line_index, line in enumerate(lines):
            width = self.get_padded_width(line.shape[1])
            windows_by_width[width] += self._place_windows(line_index, line.shape[1], width)
        frames_by_line: list[list[np.ndarray]] = [[] for _ in lines]
        for width, windows in windows_by_width.items():
            images = np.zeros((len(windows), self._net.input_size[0], width), np.uint8)
            for image, window in zip(images, windows, strict=True):
                crop = lines[window.line_index][:, window.first_column :][:, :width]
                image[:, : crop.shape[1]] = crop
            for window, scores in zip(windows, self._predict_windows(images, threads), strict=True):
                frames = scores.reshape(-1, self._net.class_count + 1)
                frames_by_line[window.line_index].append(frames[window.used_frames])
        return [np.concatenate(parts) for parts in frames_by_line]

    def _place_windows(self, line_index: int, line_width: int, window_width: int) -> list[_Window]:
        """Where windows meet, use only the frames whose receptive field is inside their window."""
        field = self._field
        first_inner_frame = -(field.first // field.stride)
        end_inner_frame = (window_width - 1 - field.last) // field.stride + 1
        step = max(end_inner_frame - first_inner_frame, 1) * field.stride
        starts = range(0, max(line_width - window_width, 0) + step, step)
        windows = []
        for start in starts:
            first_frame = 0 if start == starts[0] else first_inner_frame
            end_frame = None if start == starts[-1] else end_inner_frame
            windows.append(_Window(line_index, start, slice(first_frame, end_frame)))
        return windows

    def _predict_windows(self, images: np.ndarray, threads: int) -> list[np.ndarray]:
        """Return the flat scores of each of `images` [window, row, column]."""
        _, height, width = images.shape
        if width not in self._sessions_by_width:
            net = self._net.with_width(width)
            self._sessions_by_width[width] = InferenceSession(net, self._tensors, (height, width))
        session = self._sessions_by_width[width]
        if len(images) < MIN_BATCHED_WINDOWS:
            return [session.predict_single(image) for image in images]
        return list(session.evaluate(Samples.from_arrays(images), threads).scores)
