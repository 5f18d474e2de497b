"""Synthetic text lines, generated from images of single characters to train a CTC model.

`glyphs.py` converts a dataset's images to glyphs, and `builtin_glyphs.py` adds drawn and printed
ones. `line_layout.py`, `clutter.py` and `backgrounds.py` sample the parameters of each line, and
the engine rasterizes it.
"""

from mnistlm.synthesis.line_synthesizer import LineSynthesizer

__all__ = ["LineSynthesizer"]
