"""Formats C expressions and statements, and escapes users' text so that it stays text."""

import re
import textwrap
from collections.abc import Callable

import numpy as np

LINE_WIDTH = 100
INDENT = "    "

Expression = str | int
Statements = list[str]  # one line of C each


def to_identifier(name: str) -> str:
    """Reduce `name` to ASCII letters, digits and underscores, starting with a letter."""
    identifier = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return identifier if identifier[:1].isalpha() else f"net_{identifier}".rstrip("_")


def format_string(text: str) -> str:
    """Return a UTF-8 string literal. A question mark is escaped, as it could start a trigraph."""
    characters = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(characters)}"'


def format_comment(*paragraphs: str) -> str:
    """Return an ASCII comment, without any character that could end it or join its lines."""
    lines = []
    for paragraph in paragraphs:
        ascii_text = re.sub(r"[^ -~]|[*?\\]", "_", paragraph.replace("×", "x"))
        lines += ["", *textwrap.wrap(ascii_text, LINE_WIDTH - len("/*  */"))]
    if len(lines) == 2:
        return f"/* {lines[1]} */"
    return "\n".join(["/*", *(f" * {line}".rstrip() for line in lines[1:]), " */"])


def format_number(value: float | np.number) -> str:
    """Return an integer literal, or the shortest literal of a float32."""
    return str(value) if isinstance(value, int | np.integer) else f"{np.float32(value)!s}f"


def format_sum(*terms: tuple[Expression, float], constant: float = 0) -> str:
    """Return the sum of expression × coefficient over `terms`, plus `constant`, simplified."""
    products = []
    for expression, coefficient in terms:
        if isinstance(expression, int):
            constant += expression * coefficient
        elif coefficient == 1:
            products.append(expression)
        elif coefficient:
            is_compound = " + " in expression or " - " in expression
            factor = f"({expression})" if is_compound else expression
            products.append(f"{factor} * {format_number(coefficient)}")
    if not products:
        return format_number(constant)
    if not constant:
        return " + ".join(products)
    sign = "-" if constant < 0 else "+"
    return f"{' + '.join(products)} {sign} {format_number(abs(constant))}"


def format_index(*terms: tuple[Expression, int], constant: int = 0) -> Expression:
    """Like `format_sum` for integers, but return an int if the result is a constant."""
    text = format_sum(*terms, constant=constant)
    return int(text) if text.lstrip("-").isdecimal() else text


def format_block(head: str, body: Statements) -> Statements:
    """Return `body` in braces after a loop's or a condition's head."""
    return [f"{head} {{", *(INDENT + line for line in body), "}"]


def format_loop(
    variable: str, values: range, generate_body: Callable[[Expression], Statements]
) -> Statements:
    """Return a `for` loop. For a single value, return only the body, with the value as index."""
    if len(values) == 1:
        return generate_body(values[0])
    increment = f"{variable}++" if values.step == 1 else f"{variable} += {values.step}"
    head = f"for (int32_t {variable} = {values.start}; {variable} < {values.stop}; {increment})"
    return format_block(head, generate_body(variable))


def format_grid_loop(
    variables: tuple[str, str],
    size: tuple[int, ...],
    generate_body: Callable[[Expression, Expression], Statements],
) -> Statements:
    """Return nested loops over the rows and columns of a grid of `size`."""

    def generate_row(row: Expression) -> Statements:
        return format_loop(variables[1], range(size[1]), lambda column: generate_body(row, column))

    return format_loop(variables[0], range(size[0]), generate_row)


def format_function(signature: str, body: Statements) -> str:
    """Return a definition, which casts unused parameters to void to avoid a warning."""
    identifiers = set(re.findall(r"\w+", "\n".join(body))) | {"void"}
    parameters = re.findall(r"(\w+)[,)]", signature)
    casts = [f"(void){name};" for name in parameters if name not in identifiers]
    return "\n".join([signature, "{", *(INDENT + line for line in casts + body), "}"])
