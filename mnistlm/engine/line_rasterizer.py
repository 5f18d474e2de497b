"""Renders synthetic text lines from their layouts, on the worker threads."""

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.ir import Block
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import SAMPLE_RECORDS, ceil_divide, round_up, wrap_array
from mnistlm.engine.runtime.executor import LaunchConfig, Program, make_step_coefficients
from mnistlm.engine.runtime.samples import Samples
from mnistlm.engine.target import LANES

TEXTURE_FIELDS = ("paper", "grain", "pressure")  # the fields of a line that index a texture


class LineRasterizer:
    """Holds the glyphs and textures that layouts refer to by index.

    A line's layout is one record of LINE_DTYPE and several of GLYPH_DTYPE. `abi` describes their
    fields.
    """

    LINE_DTYPE = np.dtype([(name, np.float32) for name in abi.LINE_FIELD_NAMES])
    GLYPH_DTYPE = np.dtype([(name, np.float32) for name in abi.GLYPH_FIELD_NAMES])
    GLYPH_SIDE = abi.GLYPH_CELL_SIZE
    TEXTURE_SHAPE = abi.TEXTURE_HEIGHT, abi.TEXTURE_WIDTH

    def __init__(
        self,
        size: tuple[int, int],
        glyphs_per_line: int,
        stroke_starts: np.ndarray,
        stroke_points: np.ndarray,
        glyph_images: np.ndarray,
        textures: np.ndarray,
    ) -> None:
        """Compile the program for lines of `size` (height, width).

        Glyph g is traced through `stroke_points` [point, (u, v)], from index `stroke_starts[g]` up
        to `stroke_starts[g + 1]`. The first glyphs can also be stamped from `glyph_images`, uint8
        [glyph, GLYPH_SIDE, GLYPH_SIDE]. `textures` is [texture, *TEXTURE_SHAPE].
        """
        assert glyph_images.shape[1:] == (self.GLYPH_SIDE, self.GLYPH_SIDE)
        assert textures.shape[1:] == self.TEXTURE_SHAPE
        self.size = size
        self._glyph_count = len(stroke_starts) - 1
        self._image_count = len(glyph_images)
        self._texture_count = len(textures)
        height, width = size
        padded_width = round_up(width, LANES)
        builder = PlanBuilder(Block(samples_in_lanes=False, group_count=1))
        builder.emit(
            "rasterize_line",
            SAMPLE_RECORDS,
            glyphs_per_line,
            builder.allocate("canvas", FLOAT32_BYTES * height * padded_width, abi.SPACE_SCRATCH),
            height,
            width,
            np.arange(padded_width, dtype=float),
            stroke_starts,
            stroke_points,
            wrap_array(glyph_images, "glyphs"),
            textures,
        )
        # A layout's bytes are passed as the sample's image, and its pixels are the result row.
        layout_bytes = self.LINE_DTYPE.itemsize + glyphs_per_line * self.GLYPH_DTYPE.itemsize
        result_size = ceil_divide(height * width, FLOAT32_BYTES)
        launch = LaunchConfig(1, (layout_bytes,), result_size, independent_steps=True)
        self._program = Program(builder.build(), launch)

    def rasterize(self, lines: np.ndarray, glyphs: np.ndarray, threads: int) -> np.ndarray:
        """Return uint8 [line, row, column] for `lines` [line] and their `glyphs` [line, glyph]."""
        # The kernel checks no bounds.
        index_limits = np.where(glyphs["stamped"] > 0, self._image_count, self._glyph_count)
        assert ((glyphs["glyph"] >= 0) & (glyphs["glyph"] < index_limits)).all()
        assert all(lines[name].max() < self._texture_count for name in TEXTURE_FIELDS)
        layouts = np.hstack([lines[:, None].view(np.uint8), glyphs.view(np.uint8)])
        rows = self._program.run(Samples.from_arrays(layouts), make_step_coefficients(), threads)
        height, width = self.size
        pixels = rows.view(np.uint8)[:, : height * width]
        return np.ascontiguousarray(pixels).reshape(-1, height, width)
