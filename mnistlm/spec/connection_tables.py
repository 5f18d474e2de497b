"""Connection tables of convolutions and codes of RBF layers, built from their forms in a spec.

The random forms use `np.random.RandomState`, whose stream NumPy never changes: a saved model
stores only the seed.
"""

import numpy as np

from mnistlm.errors import InputError, format_suggestion
from mnistlm.spec.values import NonNegativeInt, PositiveInt, Section


class RandomTable(Section, frozen=True):
    """Connects each output channel to `fan_in` random input channels."""

    fan_in: PositiveInt
    seed: NonNegativeInt = 0


# A name in `[tables]`, the input channels of each output channel, a random table, or None for all.
Connectivity = str | tuple[tuple[int, ...], ...] | RandomTable | None


def build_connection_table(
    connect: Connectivity, output_count: int, input_count: int, tables: dict[str, str]
) -> np.ndarray:
    """Return bool [output channel, input channel]. `tables` is the spec's `[tables]` section."""
    if connect is None:
        return np.ones((output_count, input_count), bool)
    if isinstance(connect, str):
        table = _parse_named_table(connect, tables, output_count, input_count)
    elif isinstance(connect, RandomTable):
        table = _sample_random_table(connect, output_count, input_count)
    else:
        table = _build_table_from_lists(connect, output_count, input_count)
    has_input = table.any(axis=1)
    if not has_input.all():
        raise InputError(
            f"connect: output channel {has_input.argmin()} has no input; expected at least one"
        )
    return table


def format_connection_table(table: np.ndarray) -> list[str]:
    """Format bool [output channel, input channel] as in `[tables]`: one row per input channel."""
    return ["".join("X" if is_connected else "." for is_connected in row) for row in table.T]


def build_rbf_codes(
    table_name: str | None, class_count: int, input_count: int, tables: dict[str, str]
) -> np.ndarray:
    """Return float32 ±1 codes [class, input]: a table's side-by-side bitmaps, or random ones."""
    if table_name is None:
        bits = np.random.RandomState(0).randint(2, size=(class_count, input_count))
        return (bits * 2 - 1).astype(np.float32)
    rows = [line.split() for line in _get_table_lines(table_name, tables)]
    for row_number, row in enumerate(rows, 1):
        if len(row) != class_count:
            raise InputError(
                f"table '{table_name}', row {row_number}: expected {class_count} bitmaps "
                f"separated by spaces, got {len(row)}"
            )
    bitmaps = ["".join(row[index] for row in rows) for index in range(class_count)]
    bits = _parse_bit_rows(bitmaps, input_count, f"table '{table_name}', bitmap")
    return np.where(bits, 1, -1).astype(np.float32)


def append_random_codes(table_text: str, count: int) -> str:
    """Return an RBF code table with `count` random bitmaps after its existing ones."""
    rows = [line.split() for line in table_text.splitlines() if line.strip()]
    rng = np.random.RandomState(len(rows[0]))  # each extension of a table gets a different seed
    for row in rows:
        row += ["".join(rng.choice([".", "X"], len(row[0]))) for _ in range(count)]
    return "".join(" ".join(row) + "\n" for row in rows)


def _get_table_lines(name: str, tables: dict[str, str]) -> list[str]:
    if name not in tables:
        hint = format_suggestion(name, tables) if tables else "The spec has no [tables] section."
        raise InputError(f"there is no table '{name}'. {hint}")
    return [line for line in tables[name].splitlines() if line.strip()]


def _parse_bit_rows(rows: list[str], width: int, location: str) -> np.ndarray:
    """Parse strings of 'X' and '.' into bool [row, width]. `location` prefixes error messages."""
    for row_number, row in enumerate(rows, 1):
        if len(row) != width:
            raise InputError(
                f"{location} {row_number}: expected {width} characters, got {len(row)}"
            )
        invalid_characters = set(row) - set("Xx.")
        if invalid_characters:
            raise InputError(
                f"{location} {row_number}: expected 'X' or '.', got {min(invalid_characters)!r}"
            )
    return np.array([[character != "." for character in row] for row in rows])


def _parse_named_table(
    name: str, tables: dict[str, str], output_count: int, input_count: int
) -> np.ndarray:
    rows = ["".join(line.split()) for line in _get_table_lines(name, tables)]
    if len(rows) != input_count:
        raise InputError(
            f"table '{name}': expected {input_count} rows, one per input channel, got {len(rows)}"
        )
    location = f"table '{name}' (one column per output channel), row"
    return _parse_bit_rows(rows, output_count, location).T


def _build_table_from_lists(
    input_lists: tuple[tuple[int, ...], ...], output_count: int, input_count: int
) -> np.ndarray:
    if len(input_lists) != output_count:
        raise InputError(
            f"connect: expected {output_count} lists, one per output channel, "
            f"got {len(input_lists)}"
        )
    table = np.zeros((output_count, input_count), bool)
    for output_channel, input_channels in enumerate(input_lists):
        valid_channels = {channel for channel in input_channels if 0 <= channel < input_count}
        if len(valid_channels) != len(input_channels):
            raise InputError(
                f"connect, output channel {output_channel}: expected distinct input channels "
                f"from 0 to {input_count - 1}, got {list(input_channels)}"
            )
        table[output_channel, list(input_channels)] = True
    return table


def _sample_random_table(config: RandomTable, output_count: int, input_count: int) -> np.ndarray:
    """Give each output channel the least used input channels, breaking ties at random."""
    if config.fan_in > input_count:
        raise InputError(f"connect: fan_in must be <= {input_count}, got {config.fan_in}")
    rng = np.random.RandomState(config.seed % 2**32)
    table = np.zeros((output_count, input_count), bool)
    use_counts = np.zeros(input_count)
    for row in table:
        least_used_first = np.argsort(use_counts + rng.random_sample(input_count))
        row[least_used_first[: config.fan_in]] = True
        use_counts += row
    return table
