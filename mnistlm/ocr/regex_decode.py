"""CTC decoding that is constrained by a regular expression.

The expression becomes a Glushkov automaton, which has one state for each position in it that
consumes a character. Viterbi's algorithm finds the best path through the frames and those states.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mnistlm.errors import InputError
from mnistlm.ocr.ctc_decode import MIN_PROBABILITY
from mnistlm.utils.formatting import format_list

MAX_PATTERN_LENGTH = 500  # characters
MAX_STATE_COUNT = 200  # characters of the pattern, with its repeats expanded
MAX_ATOM_COUNT = 10 * MAX_STATE_COUNT  # limits repeats of empty groups, which add no states
MAX_TRELLIS_SIZE = 1 << 26  # frames × states × classes
MAX_LISTED_CLASSES = 40  # in an error message

CHARACTER_TOKEN = re.compile(  # a character class, an escape or a literal
    r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\(?:x\w\w|u\w{4}|[dDwWsS]|[^\w])|[^\\()|*+?^$]", re.DOTALL
)
QUANTIFIER_TOKEN = re.compile(r"([*+?]|\{\d+\}|\{\d*,\d*\})\??")
GROUP_START_TOKEN = re.compile(r"\((?:\?:|\?P<\w+>|(?!\?))")
END_ANCHOR_TOKEN = re.compile(r"\$(?=[|)]|\Z)")
QUANTIFIER_EXPANSIONS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


@dataclass(frozen=True)
class Automaton:
    """A Glushkov automaton. State 0 is the start, and consumes no character."""

    consumes: np.ndarray  # bool [state, class]
    predecessors: np.ndarray  # bool [state, previous state]
    is_final: np.ndarray  # bool [state]

    def find_best_path(self, scores: np.ndarray) -> np.ndarray | None:
        """Return the most probable path, int [frame], whose text matches.

        `scores` are probabilities [frame, class], with the blank last. Return None if there are
        too few frames for any match.
        """
        trellis_size = len(scores) * self.consumes.size
        if trellis_size > MAX_TRELLIS_SIZE:
            raise InputError(
                f"the line is too long for so large a pattern: frames × states × classes is "
                f"{trellis_size:,}, over the limit of {MAX_TRELLIS_SIZE:,}"
            )
        log_scores = np.log(np.maximum(scores, MIN_PROBABILITY), dtype=np.float32)
        is_allowed = np.column_stack([self.consumes, np.ones(len(self.consumes))])
        log_mask = np.where(is_allowed, 0, -np.inf)
        # trellis[t, state, class]: the best log probability of t frames that end there.
        trellis = np.full((len(scores) + 1, *log_mask.shape), -np.inf, np.float32)
        trellis[0, 0, -1] = 0
        edge_targets, edge_sources = np.nonzero(self.predecessors)
        targets, first_edges = np.unique(edge_targets, return_index=True)
        for previous, current, frame_scores in zip(trellis, trellis[1:], log_scores, strict=False):
            current[:] = previous
            if len(targets):
                # A new character must differ from the previous frame's class, or they would merge.
                edge_scores = _compute_max_of_others(previous)[edge_sources]
                entering = np.maximum.reduceat(edge_scores, first_edges)
                current[targets] = np.maximum(previous[targets], entering)
            current[:, -1] = previous.max(axis=1)
            current += frame_scores + log_mask
        return self._backtrack(trellis)

    def can_match_nonempty_text(self) -> bool:
        """Return whether a final state other than the start can be reached."""
        is_reachable = np.arange(len(self.consumes)) == 0
        has_class = self.consumes.any(axis=1)
        for _ in range(len(self.consumes)):
            is_reachable |= has_class & (self.predecessors & is_reachable).any(axis=1)
        return bool((is_reachable & self.is_final)[1:].any())

    def _backtrack(self, trellis: np.ndarray) -> np.ndarray | None:
        blank_index = trellis.shape[2] - 1
        candidates = np.where(self.is_final[:, None], trellis[-1], -np.inf)
        if candidates.max() == -np.inf:
            return None
        reversed_path = []
        for previous in trellis[-2::-1]:
            state, class_index = divmod(int(candidates.argmax()), blank_index + 1)
            reversed_path.append(class_index)
            candidates = np.full_like(previous, -np.inf)
            if class_index == blank_index:
                candidates[state] = previous[state]
            else:  # the character either starts here, after another class, or continues
                candidates[self.predecessors[state]] = previous[self.predecessors[state]]
                candidates[:, class_index] = -np.inf
                candidates[state, class_index] = previous[state, class_index]
        return np.array(reversed_path[::-1], int)


def _compute_max_of_others(values: np.ndarray) -> np.ndarray:
    """Return, for each entry of a matrix, the maximum of the other entries in its row."""
    ascending = np.sort(values, axis=1)
    return np.where(values == ascending[:, -1:], ascending[:, -2:-1], ascending[:, -1:])


@lru_cache(16)
def compile_pattern(pattern: str, classes: tuple[str, ...]) -> Automaton:
    """Return the automaton for the texts over `classes` that `pattern` matches in full.

    Raises InputError if the pattern is invalid, unsupported or too large, or matches no such text.
    """
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise InputError(
            f"pattern has {len(pattern):,} characters, over the limit of {MAX_PATTERN_LENGTH}"
        )
    try:
        re.compile(pattern)
        automaton = _PatternParser(pattern, classes).build_automaton()
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"pattern '{pattern}' is not a regular expression: {error}") from None
    if not automaton.can_match_nonempty_text():
        raise InputError(
            f"pattern '{pattern}' matches nothing that the model can output. Its classes are "
            f"{format_list(classes, MAX_LISTED_CLASSES)}; spaces are not read, so leave them out."
        )
    return automaton


class _Fragment(NamedTuple):
    """A subexpression: the states at which it can start and end, and whether it can be empty."""

    first_states: set[int]
    last_states: set[int]
    is_nullable: bool


EMPTY_FRAGMENT = _Fragment(set(), set(), is_nullable=True)


def _parse_quantifier(quantifier: str) -> tuple[int, int | None]:
    """Return the minimum and maximum repeat counts. The maximum is None if it is unbounded."""
    minimum, comma, maximum = QUANTIFIER_EXPANSIONS.get(quantifier, quantifier)[1:-1].partition(",")
    if comma and not maximum:
        return int(minimum or 0), None
    return int(minimum or 0), int(maximum or minimum)


class _PatternParser:
    """A recursive descent parser for a pattern that `re` has already accepted."""

    def __init__(self, pattern: str, classes: Sequence[str]) -> None:
        self._pattern = pattern
        self._classes = classes
        self._offset = 0
        self._atom_count = 0
        self._consumes = [[False] * len(classes)]
        self._predecessors: list[set[int]] = [set()]

    def build_automaton(self) -> Automaton:
        start = _Fragment({0}, {0}, is_nullable=False)
        expression = self._concatenate(start, self._parse_alternation())
        states = np.arange(len(self._consumes))
        return Automaton(
            consumes=np.array(self._consumes),
            predecessors=np.array([np.isin(states, list(each)) for each in self._predecessors]),
            is_final=np.isin(states, list(expression.last_states)),
        )

    def _consume(self, token: re.Pattern[str] | str) -> str:
        """Advance past `token` and return its text, or return "" if it does not come next."""
        match = re.compile(token).match(self._pattern, self._offset)
        if not match:
            return ""
        self._offset = match.end()
        return match[0]

    def _concatenate(self, head: _Fragment, tail: _Fragment) -> _Fragment:
        """Add the transitions from `head` to `tail`, and return the two as one fragment."""
        for state in tail.first_states:
            self._predecessors[state] |= head.last_states
        return _Fragment(
            head.first_states | tail.first_states if head.is_nullable else head.first_states,
            head.last_states | tail.last_states if tail.is_nullable else tail.last_states,
            head.is_nullable and tail.is_nullable,
        )

    def _parse_alternation(self) -> _Fragment:
        fragment = self._parse_sequence()
        while self._consume(r"\|"):
            alternative = self._parse_sequence()
            fragment = _Fragment(
                fragment.first_states | alternative.first_states,
                fragment.last_states | alternative.last_states,
                fragment.is_nullable or alternative.is_nullable,
            )
        return fragment

    def _parse_sequence(self) -> _Fragment:
        """Anchors at either end are skipped, since the whole line must match anyway."""
        fragment = EMPTY_FRAGMENT
        self._consume(r"\^")
        while not self._consume(END_ANCHOR_TOKEN):
            if self._pattern[self._offset : self._offset + 1] in ("", "|", ")"):
                break
            fragment = self._concatenate(fragment, self._parse_repetition())
        return fragment

    def _parse_repetition(self) -> _Fragment:
        """Each copy of a repeated atom gets states of its own by being parsed again."""
        atom_offset = self._offset
        copies = [self._parse_atom()]
        quantifier = QUANTIFIER_TOKEN.match(self._pattern, self._offset)
        if not quantifier:
            return copies[0]
        min_count, max_count = _parse_quantifier(quantifier[1])
        copy_count = max(min_count, 1) if max_count is None else max_count
        while len(copies) < copy_count:
            self._offset = atom_offset
            copies.append(self._parse_atom())
        self._offset = quantifier.end()
        if max_count is None:
            self._concatenate(copies[-1], copies[-1])
        fragment = EMPTY_FRAGMENT
        for index in reversed(range(copy_count)):
            fragment = self._concatenate(copies[index], fragment)
            if index >= min_count:
                fragment = fragment._replace(is_nullable=True)
        return fragment

    def _parse_atom(self) -> _Fragment:
        self._atom_count += 1
        if len(self._consumes) > MAX_STATE_COUNT or self._atom_count > MAX_ATOM_COUNT:
            raise InputError(
                f"pattern '{self._pattern}' is over the limit of {MAX_STATE_COUNT} characters "
                "when its repeats are expanded"
            )
        if self._consume(GROUP_START_TOKEN):
            group = self._parse_alternation()
            self._consume(r"\)")
            return group
        token = self._consume(CHARACTER_TOKEN)
        if not token:
            raise InputError(
                f"pattern cannot use '{self._pattern[self._offset : self._offset + 3]}'. It may "
                "have characters, classes such as \\d and [0-9], groups, | and repeats."
            )
        state = len(self._consumes)
        self._consumes.append([bool(re.fullmatch(token, name)) for name in self._classes])
        self._predecessors.append(set())
        return _Fragment({state}, {state}, is_nullable=False)
