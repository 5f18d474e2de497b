"""Chooses TFLite biases and multipliers that round as mnistlm's integer layers do.

mnistlm rounds a scaled accumulator once. TFLite rounds twice: after multiplying by the
multiplier's mantissa, and after dividing by its power of two, 2^n. A positive result therefore
steps up 2^−(n + 1) early. Left alone, that changes about one activation in a thousand (one in
fifty with 4-bit weights), and then the labels of nearly tied images.

Both are staircases with 255 steps. This module searches for the weight factor, bias and multiplier
that put each of TFLite's steps at the same integer sum as mnistlm's.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mnistlm.models.quantized.quant_params import QMAX

STEP_CODES = np.arange(1, QMAX + 1)
# Multipliers are fitted to the steps from each of these indices on. The first steps constrain
# a multiplier the least reliably, so they are also left out in case no exact fit exists.
FIRST_FITTED_STEPS = 0, 15, 63


class Staircase(NamedTuple):
    """code = clip(round((gain × sum + offset) / 2^shift), 0, 255), with halves rounded up."""

    gain: int  # positive
    offset: int
    shift: int

    @property
    def slope(self) -> float:
        return self.gain / 2**self.shift

    def compute_steps(self) -> np.ndarray:
        """Return the lowest sum that gives at least each of STEP_CODES."""
        half = (1 << self.shift) >> 1
        return -((self.offset + half - (STEP_CODES << self.shift)) // self.gain)


class Requantization(NamedTuple):
    """TFLite's code = (weight_factor × sum + bias) × multiplier, with its zero point at code 0."""

    weight_factor: int
    bias: int
    multiplier: float


def fit_requantization(staircase: Staircase, weight_factors: Iterable[int]) -> Requantization:
    """Return the first exact fit with one of `weight_factors`, or else the closest fit."""
    steps = staircase.compute_steps()
    fits = []
    for weight_factor in weight_factors:
        fits.append(_fit_with_factor(staircase, steps, weight_factor))
        if not fits[-1][0]:
            break
    return min(fits)[1]


def _fit_with_factor(
    staircase: Staircase, steps: np.ndarray, weight_factor: int
) -> tuple[float, Requantization]:
    """Return (the total distance between the two staircases' steps, the best fit)."""
    slope = np.array([[staircase.slope / weight_factor]])
    thresholds = _compute_thresholds(slope)
    # The real-valued sum at which the first step lies, halfway between two integer numerators.
    unit = 1 << staircase.shift
    first_step = (unit - unit // 2 - 0.5 - staircase.offset) / staircase.gain
    ideal_bias = thresholds[0, 0] / slope[0, 0] - weight_factor * first_step
    biases = np.floor(ideal_bias) + np.arange(2.0)[:, None]

    # Step j is exact if its accumulator reaches the threshold, and the one before does not.
    accumulators = weight_factor * steps + biases
    lower_bounds = thresholds / accumulators.clip(0.5)
    upper_bounds = thresholds / (accumulators - weight_factor).clip(0.5)
    midpoints = [
        (lower_bounds[:, first:].max(axis=1) + upper_bounds[:, first:].min(axis=1)) / 2
        for first in FIRST_FITTED_STEPS
    ]
    candidates = np.stack([slope[0].repeat(len(biases)), *midpoints])
    multipliers = candidates.astype(np.float32).astype(float)[:, :, None]  # [candidate, bias, 1]
    fitted_sums = (_compute_thresholds(multipliers) / multipliers - biases) / weight_factor
    distances = np.abs(np.ceil(fitted_sums) - steps).sum(axis=2)
    best = np.unravel_index(distances.argmin(), distances.shape)
    fit = Requantization(weight_factor, int(biases[best[1], 0]), float(multipliers[best][0]))
    return float(distances[best]), fit


def _compute_thresholds(multipliers: np.ndarray) -> np.ndarray:
    """Return the lowest accumulator × multiplier that TFLite rounds to each of STEP_CODES."""
    _, exponents = np.frexp(multipliers)
    return STEP_CODES - 0.5 - np.where(exponents < 0, 2.0 ** (exponents - 1), 0)
