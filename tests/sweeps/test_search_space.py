"""Parsing of --vary, and the candidates that a search space generates."""

import pytest

from mnistlm import InputError
from mnistlm.sweeps.search_space import (
    MAX_RUN_COUNT,
    Range,
    create_search_space,
    generate_candidates,
    parse_vary_option,
)

RANGES = {"train.rate": Range(1e-4, 1), "train.epochs": Range(1, 3)}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("sgd,adam", ["sgd", "adam"]),
        ("[28,30],32", [[28, 30], 32]),
        (".5,-.25, .1", [0.5, -0.25, 0.1]),
        ("1e-4:1", Range(1e-4, 1)),
        (".001:.1", Range(0.001, 0.1)),
        ("1:3", Range(1, 3)),
    ],
)
def test_vary_option_parses_choices_or_range(values, expected):
    vary = dict([parse_vary_option(f"key={values}")])
    assert create_search_space(vary) == {"key": expected}


def test_random_candidates_are_reproducible():
    space = RANGES | {"train.optimizer": ["sgd", "adam"]}
    assert generate_candidates(space, 200, 1) == generate_candidates(space, 200, 1)


def test_integer_range_includes_both_bounds():
    candidates = generate_candidates(RANGES, 200, 1)
    assert {candidate["train.epochs"] for candidate in candidates} == {1, 2, 3}


def test_wide_range_is_sampled_log_uniformly():
    candidates = generate_candidates(RANGES, 200, 1)
    below_geometric_mean = sum(candidate["train.rate"] < 0.01 for candidate in candidates)
    assert 80 < below_geometric_mean < 120


def test_grid_rejects_range():
    with pytest.raises(InputError, match=r"train\.rate: .* needs --random"):
        generate_candidates(RANGES, None, 1)


def test_grid_rejects_too_many_runs():
    with pytest.raises(InputError, match=f"got {2 * MAX_RUN_COUNT:,}"):
        generate_candidates({"key": [1, 2]}, None, MAX_RUN_COUNT)
