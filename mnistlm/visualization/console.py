"""Terminal output. Users' text is escaped, so that it cannot style or control the terminal."""

import logging
import re
import time
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.control import Control
from rich.segment import ControlType
from rich.table import Table

PROGRESS_LOGGER_NAME = "mnistlm.progress"
REDIRECTED_PROGRESS_INTERVAL_SECONDS = 5
MISSING_VALUE = "–"
_ERASE_WHOLE_LINE = (ControlType.ERASE_IN_LINE, 2)
# C0 and C1 controls except newline, bidirectional overrides, and lone surrogates.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)

stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


def escape_non_ascii(text: str) -> str:
    """Replace each character that is not printable ASCII by its Python escape sequence."""
    return ascii(text)[1:-1]


def escape_control_characters(value: object) -> str:
    """Return `str(value)`, with each control character replaced by its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: escape_non_ascii(match.group()), str(value))


def format_cell(value: object) -> str:
    """Format a table cell: floats to three significant digits, and integers with separators."""
    if value is None:
        return MISSING_VALUE
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, int):
        return f"{value:,}"
    return escape_control_characters(value)


def format_percent(fraction: float | None) -> str:
    return MISSING_VALUE if fraction is None else f"{fraction:.2%}"


def print_result(text: str = "", style: str | None = None) -> None:
    """Print to standard output. Long lines are not wrapped, so that they can be copied."""
    clear_status_line()
    stdout_console.print(escape_control_characters(text), style=style, soft_wrap=True)


def print_heading(text: str) -> None:
    """Print a bold line to standard output, after a blank line."""
    print_result(f"\n{text}", "bold")


def print_message(text: str, style: str | None = None) -> None:
    """Print to standard error."""
    clear_status_line()
    stderr_console.print(escape_control_characters(text), style=style, soft_wrap=True)


def print_table(
    headers: Sequence[str], rows: Iterable[Iterable[object]], text_column_count: int = 1
) -> None:
    """Print a table. The first `text_column_count` columns align left, and the others right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column_index, header in enumerate(headers):
        table.add_column(
            escape_control_characters(header),
            justify="left" if column_index < text_column_count else "right",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*map(format_cell, row))
    clear_status_line()
    stdout_console.print(table)


class _StatusLine:
    """A transient line of progress on standard error, which any later output replaces."""

    def __init__(self) -> None:
        self._is_visible = False

    def show(self, text: str) -> None:
        self.clear()
        escaped = escape_control_characters(text)
        stderr_console.print(escaped, end="", no_wrap=True, overflow="ellipsis")
        self._is_visible = True

    def clear(self) -> None:
        if self._is_visible:
            stderr_console.control(Control(ControlType.CARRIAGE_RETURN, _ERASE_WHOLE_LINE))
        self._is_visible = False


_status_line = _StatusLine()


def clear_status_line() -> None:
    """Erase the progress line. Call this before writing to the terminal by other means."""
    _status_line.clear()


class ConsoleLogHandler(logging.Handler):
    """Prints log records to standard error.

    Progress records overwrite each other on a terminal, and are rate-limited in a file or pipe.
    """

    def __init__(self) -> None:
        super().__init__()
        self._next_progress_time = time.time() + REDIRECTED_PROGRESS_INTERVAL_SECONDS

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.name != PROGRESS_LOGGER_NAME:
            print_message(message, "yellow" if record.levelno >= logging.WARNING else None)
        elif stderr_console.is_terminal:
            _status_line.show(message)
        elif record.created >= self._next_progress_time:
            self._next_progress_time = record.created + REDIRECTED_PROGRESS_INTERVAL_SECONDS
            print_message(message)
