"""Warnings and notes as typed values, which become text only where they are shown."""

import logging
from collections.abc import Hashable, Iterable

from msgspec import Struct


class Diagnostic(Struct, frozen=True):
    """Something to tell the user. Each kind is a subclass that holds its values.

    It is a Struct, because defining as many dataclasses would add 30 ms to start-up.
    """

    def format_message(self) -> str:
        """Return the diagnostic as one or more English sentences."""
        raise NotImplementedError

    @property
    def deduplication_key(self) -> Hashable:
        """Equal for diagnostics that repeat each other; by default, for all of one class."""
        return type(self)


def format_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[str]:
    """Return the message of each diagnostic, in order."""
    return [diagnostic.format_message() for diagnostic in diagnostics]


def log_diagnostics(
    logger: logging.Logger, diagnostics: Iterable[Diagnostic], level: int = logging.WARNING
) -> None:
    """Write one log record for each diagnostic."""
    for diagnostic in diagnostics:
        logger.log(level, diagnostic.format_message())


class DiagnosticLogger:
    """Logs diagnostics as warnings, and remembers their keys so that repeats can be skipped."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._logged_keys: set[Hashable] = set()

    def log(self, diagnostics: Iterable[Diagnostic]) -> None:
        """Log every diagnostic."""
        for diagnostic in diagnostics:
            self._logger.warning(diagnostic.format_message())
            self._logged_keys.add(diagnostic.deduplication_key)

    def log_once(self, diagnostics: Iterable[Diagnostic]) -> None:
        """Log the diagnostics whose `deduplication_key` no earlier call has logged."""
        self.log([item for item in diagnostics if item.deduplication_key not in self._logged_keys])
