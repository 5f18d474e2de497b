"""Tick positions for the axes of plots."""

import numpy as np

MAX_DECADES_WITH_MINOR_TICKS = 2.5  # a shorter log axis also has ticks at 2 and 5
MAX_LOG_INTERVAL_COUNT = 8


def choose_tick_step(span: float, max_interval_count: int) -> float:
    """Return the smallest step of 1, 2 or 5 × 10ⁿ that covers `span` in `max_interval_count`."""
    min_step = span / max_interval_count
    steps = 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10])
    return float(steps[np.argmax(steps >= min_step)])


def compute_interior_ticks(low: float, high: float, max_interval_count: int) -> np.ndarray:
    """Return evenly spaced round numbers within [low, high]."""
    step = choose_tick_step(high - low, max_interval_count)
    ticks = np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step
    return ticks + 0.0  # turns -0.0 into 0.0


def compute_covering_ticks(high: float, max_interval_count: int) -> np.ndarray:
    """Return evenly spaced round numbers from 0 to at least `high`."""
    step = choose_tick_step(high, max_interval_count)
    return np.arange(np.ceil(high / step) + 1) * step


def compute_log_ticks(low: float, high: float) -> np.ndarray:
    """Return at least two ticks of a log axis that covers the positive range [low, high]."""
    low_exponent, high_exponent = np.log10([low, high])
    decade_count = high_exponent - low_exponent
    stride = np.ceil(decade_count / MAX_LOG_INTERVAL_COUNT) or 1
    start = np.floor(low_exponent) - stride
    stop = np.ceil(high_exponent) + 2 * stride
    mantissas = [1, 2, 5] if decade_count < MAX_DECADES_WITH_MINOR_TICKS else [1]
    ticks = np.outer(10 ** np.arange(start, stop, stride), mantissas).ravel()
    first = np.searchsorted(ticks, low, "right") - 1
    last = max(np.searchsorted(ticks, high), first + 1)
    return ticks[first : last + 1]
