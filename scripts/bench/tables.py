"""Markdown tables, printed row by row so that a long measurement shows its progress."""

from collections.abc import Container, Sequence


def format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def print_row(*cells: object) -> None:
    print(format_row(*cells), flush=True)


def print_header(titles: Sequence[str], text_columns: Container[int] = (0,)) -> None:
    """Print the titles. Columns whose index is not in `text_columns` are aligned right."""
    print_row(*titles)
    print_row(*("---" if index in text_columns else "--:" for index in range(len(titles))))
