"""The matrices of Winograd's minimal filtering algorithm F(m, r) (Lavin and Gray, 2016).

With n = m + r − 1, the m×m output tile for an r×r filter g and an n×n input tile d is

    Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A

which takes n² multiplications per pair of channels instead of m²r². G and A evaluate polynomials
at n − 1 points and at infinity, and B interpolates. Both gradients use the same three, transposed.
"""

from functools import cache

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # small, and in ± pairs, which share sums
UNIT_POINT_INDEX = INTERPOLATION_POINTS.index(1)  # a constant input or a bias is 0 at all others
OUTPUT_TILE_SIZES = {3: (2, 3, 4, 5, 6), 5: (2, 3, 4)}  # the compiled values of m, for each r


def make_input_matrix(n: int) -> np.ndarray:
    """Return Bᵀ, of shape [n, n]."""
    numerators, _ = _compute_lagrange_basis(n)
    return numerators


def make_output_matrix(m: int, n: int) -> np.ndarray:
    """Return A, of shape [n, m], which evaluates a polynomial with m coefficients at each point."""
    finite_points = np.array(INTERPOLATION_POINTS[: n - 1], float)
    at_infinity = np.eye(m)[-1]
    return np.vstack([np.vander(finite_points, m, increasing=True), at_infinity])


def make_filter_matrix(r: int, n: int) -> np.ndarray:
    """Return G, of shape [n, r]. It includes the denominators, since it is applied least often."""
    _, denominators = _compute_lagrange_basis(n)
    return make_output_matrix(r, n) / denominators[:, None]


@cache
def _compute_lagrange_basis(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the numerators [point, coefficient] and denominators [point] of Lagrange's basis."""
    points = np.array(INTERPOLATION_POINTS[: n - 1], float)
    numerators = np.zeros((n, n))
    denominators = np.ones(n)
    for index, point in enumerate(points):
        other_points = np.delete(points, index)
        numerators[index, :-1] = polyfromroots(other_points)
        denominators[index] = np.prod(point - other_points)
    numerators[-1] = polyfromroots(points)  # the point at infinity
    # This row is scaled to sum to 1, so that a constant input keeps its value at the unit point.
    numerators[UNIT_POINT_INDEX] /= denominators[UNIT_POINT_INDEX]
    denominators[UNIT_POINT_INDEX] = 1
    return numerators, denominators
