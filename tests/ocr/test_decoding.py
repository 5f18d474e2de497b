"""CTC decoding, with and without a pattern, against an enumeration of every path."""

import itertools
import re

import numpy as np
import pytest

from mnistlm.errors import InputError
from mnistlm.ocr.ctc_decode import collapse_path, compute_text_probability
from mnistlm.ocr.regex_decode import compile_pattern

CLASSES = ("1", "2", ".")
LABELS = (*CLASSES, "")  # with the blank
FRAME_COUNT = 6
PATHS = np.array(list(itertools.product(range(len(LABELS)), repeat=FRAME_COUNT)))
PATH_TEXTS = ["".join(LABELS[index] for index, _ in itertools.groupby(path)) for path in PATHS]
PATTERNS = (
    *(r"\d{3}", r"\d+\.\d{2}", r"^1*2?$", r"(12|2\.)+", r"[^1]{2,}", r"(?:1|)(2{1,2}\.){,2}"),
    *(r".*", r"111", r"(?P<a>\d\d?)(\.\d*?)?", r"(1*)*2{0}\.", r"^1$|^22$", r"[].]\x31|a"),
)


def sample_scores(seed):
    return np.random.default_rng(seed).dirichlet([0.5] * len(LABELS), FRAME_COUNT)


def compute_path_probabilities(scores):
    return scores[np.arange(FRAME_COUNT), PATHS].prod(axis=1)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_find_best_path_returns_most_probable_match(pattern):
    is_match = np.array([bool(re.fullmatch(pattern, text)) for text in PATH_TEXTS])
    for seed in range(8):
        scores = sample_scores(seed)
        expected_index = np.argmax(compute_path_probabilities(scores) * is_match)
        path = compile_pattern(pattern, CLASSES).find_best_path(scores)
        assert path.tolist() == PATHS[expected_index].tolist()
        text = "".join(CLASSES[token.class_index] for token in collapse_path(path, scores))
        assert text == PATH_TEXTS[expected_index]


def test_find_best_path_returns_none_for_too_few_frames():
    assert compile_pattern("1{4}", CLASSES).find_best_path(sample_scores(0)) is None


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(1", "not a regular expression"),
        (r"(1)\1", "cannot use"),
        ("(?=1)1", "cannot use"),
        ("1++", "cannot use"),
        (r"\b1", "cannot use"),
        ("1$2", "cannot use"),
        ("1 2", "matches nothing"),
        ("", "matches nothing"),
        (r"(\d{100}){100}", "over the limit"),
        ("((){99999}){99999}", "over the limit"),
        pytest.param("1" * 501, "501 characters, over the limit", id="long"),
    ],
)
def test_compile_pattern_rejects_invalid_pattern(pattern, message):
    with pytest.raises(InputError, match=message):
        compile_pattern(pattern, CLASSES)


@pytest.mark.parametrize("text", ["", "1", "11", "12.", "2.22"])
def test_text_probability_is_sum_over_paths(text):
    scores = sample_scores(1)
    expected = compute_path_probabilities(scores)[np.array(PATH_TEXTS) == text].sum()
    class_indices = [CLASSES.index(character) for character in text]
    assert compute_text_probability(class_indices, scores) == pytest.approx(expected)
