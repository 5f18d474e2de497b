"""Progress of long operations, as INFO records of the logger `mnistlm.progress`."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

INITIAL_DELAY_SECONDS = 2.0  # an operation that finishes sooner logs nothing
UPDATE_INTERVAL_SECONDS = 0.5
logger = logging.getLogger("mnistlm.progress")
T = TypeVar("T")


class ProgressLogger:
    """Counts completed items, and logs 'description: count of total' at a limited rate."""

    def __init__(self, description: str, total: int | None = None) -> None:
        self.description = description
        self.total = total
        self.completed_count = 0
        self._next_log_time = time.monotonic() + INITIAL_DELAY_SECONDS

    def advance(self, count: int = 1) -> None:
        """Record `count` more completed items."""
        self.completed_count += count
        now = time.monotonic()
        if now >= self._next_log_time:
            self._next_log_time = now + UPDATE_INTERVAL_SECONDS
            suffix = f" of {self.total:,}" if self.total else ""
            logger.info(f"{self.description}: {self.completed_count:,}{suffix}")


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, counting each as completed when the next one is requested."""
    progress = ProgressLogger(description, total)
    for item in items:
        yield item
        progress.advance()
