"""The search space of a sweep, and the combinations of settings that are drawn from it."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnistlm.errors import InputError
from mnistlm.spec.loader import parse_value

MAX_RUN_COUNT = 10_000
MIN_LOG_SCALE_RATIO = 5  # of `high` to `low`


@dataclass(frozen=True)
class Range:
    """A closed interval, of integers if both bounds are integers."""

    low: float
    high: float

    def sample(self, rng: np.random.Generator) -> float:
        """Draw a value: log-uniformly if the range is positive and wide, and otherwise uniformly.

        Floats are rounded to three significant digits.
        """
        is_integer = isinstance(self.low, int) and isinstance(self.high, int)
        stop = self.high + 1 if is_integer else self.high
        fraction = rng.random()
        if self.low > 0 and self.high >= MIN_LOG_SCALE_RATIO * self.low:
            value = self.low * (stop / self.low) ** fraction
        else:
            value = self.low + (stop - self.low) * fraction
        return math.floor(value) if is_integer else float(f"{value:.3g}")


Dimension = list[Any] | Range
SearchSpace = dict[str, Dimension]  # by dotted spec key


def create_search_space(vary: Mapping[str, Any]) -> SearchSpace:
    """Convert the `vary` argument of `sweep`. A 2-tuple is a range; other iterables are choices."""
    return {key: _create_dimension(key, values) for key, values in vary.items()}


def _create_dimension(key: str, values: Any) -> Dimension:
    if isinstance(values, tuple) and len(values) == 2:
        low, high = values
        if not -math.inf < low < high < math.inf:
            raise InputError(f"{key}: a range needs finite bounds LOW < HIGH, got {low}:{high}")
        return Range(low, high)
    return [
        value.tolist() if isinstance(value, np.generic | np.ndarray) else value for value in values
    ]


def parse_vary_option(option: str) -> tuple[str, list[Any] | tuple[float, float]]:
    """Parse KEY=A,B,C to (key, [a, b, c]), or KEY=LOW:HIGH to (key, (low, high))."""
    key, _, text = map(str.strip, option.partition("="))
    if not text:
        raise InputError(f"--vary must be KEY=A,B,C or KEY=LOW:HIGH, got '{option}'")
    bounds = [parse_value(bound) for bound in text.split(":")]
    if len(bounds) == 2 and all(type(bound) in (int, float) for bound in bounds):
        return key, (bounds[0], bounds[1])
    toml_array = parse_value(f"[{text}]")
    if isinstance(toml_array, list):
        return key, toml_array
    # Unquoted strings are not valid in a TOML array.
    return key, [parse_value(item.strip()) for item in text.split(",")]


def generate_candidates(
    space: SearchSpace, draw_count: int | None, seed_count: int
) -> list[dict[str, Any]]:
    """Return the settings of each grid point, or of `draw_count` reproducible random draws.

    Raises:
        InputError: If the candidates times `seed_count` exceed `MAX_RUN_COUNT`.
    """
    if draw_count:
        _validate_run_count(draw_count * seed_count)
        rng = np.random.default_rng(0)
        return [
            {key: _sample_dimension(dimension, rng) for key, dimension in space.items()}
            for _ in range(draw_count)
        ]
    choices = []
    for key, dimension in space.items():
        if isinstance(dimension, Range):
            raise InputError(f"{key}: the range {dimension.low}:{dimension.high} needs --random N")
        choices.append(dimension)
    _validate_run_count(math.prod(map(len, choices)) * seed_count)
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*choices)]


def _sample_dimension(dimension: Dimension, rng: np.random.Generator) -> Any:
    if isinstance(dimension, Range):
        return dimension.sample(rng)
    return dimension[rng.integers(len(dimension))]


def _validate_run_count(run_count: int) -> None:
    if run_count > MAX_RUN_COUNT:
        raise InputError(f"the limit is {MAX_RUN_COUNT:,} runs in a sweep, got {run_count:,}")
