"""Winograd's F(m, 3) with integer matrices, for exact convolution in int16 and int32.

    scale² × outputs = Aᵀ · ((G · kernel · Gᵀ) ⊙ (Bᵀ · inputs · B)) · A

The scale is spread over G and A so that, for int8 weights and inputs of magnitude at most 255, both
transformed operands fit in int16. The sums may wrap modulo 2^32, which loses only the high bits
that the scale's factors of two shift out.
"""

from typing import NamedTuple

Matrix = tuple[tuple[int, ...], ...]


class IntegerTransforms(NamedTuple):
    """The matrices of one output tile size."""

    input: Matrix  # Bᵀ
    kernel: Matrix  # G
    output: Matrix  # Aᵀ
    scale: int

    @property
    def shift(self) -> int:
        """The number of factors of two in scale²."""
        return 2 * ((self.scale & -self.scale).bit_length() - 1)

    @property
    def odd_factor_inverse(self) -> int:
        """The inverse modulo 2^32 of the rest of scale²."""
        return pow(self.scale**2 >> self.shift, -1, 1 << 32)

    @property
    def max_output(self) -> int:
        """The largest magnitude of an output that is recovered exactly."""
        return (1 << (31 - self.shift)) - 1


# By the side of an output tile.
INTEGER_TRANSFORMS = {
    2: IntegerTransforms(
        input=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        kernel=((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        output=((1, 1, 1, 0), (0, 1, -1, -1)),
        scale=2,
    ),
    3: IntegerTransforms(
        input=(
            (2, -1, -2, 1, 0),
            (0, 2, 1, -1, 0),
            (0, 2, -3, 1, 0),
            (0, -1, 0, 1, 0),
            (0, 2, -1, -2, 1),
        ),
        kernel=((3, 0, 0), (3, 3, 3), (-1, 1, -1), (1, 2, 4), (0, 0, 6)),
        output=((1, 1, 1, 1, 0), (0, 1, -1, 2, 0), (0, 1, 1, 4, 1)),
        scale=6,
    ),
    4: IntegerTransforms(
        input=(
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        kernel=((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
        output=((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 4)),
        scale=24,
    ),
}
