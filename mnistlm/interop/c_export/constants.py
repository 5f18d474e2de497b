"""Constant arrays, each stored in the fewest bits that hold its values."""

from collections.abc import Callable

import numpy as np

from mnistlm.interop.c_export.syntax import (
    INDENT,
    LINE_WIDTH,
    Expression,
    format_number,
    format_sum,
)

ElementReader = Callable[[Expression], str]  # maps an index to the C expression of that element
INTEGER_TYPES = tuple(
    map(np.dtype, ["uint8", "int8", "uint16", "int16", "int32"])
)  # in order of preference
PACKED_BIT_WIDTHS = (2, 4)


def get_narrowest_dtype(values: np.ndarray) -> np.dtype:
    """Return float32 for floats, or else the smallest integer type that holds all `values`."""
    if values.dtype.kind == "f":
        return np.dtype(np.float32)
    low, high = values.min(), values.max()
    candidates = [np.iinfo(dtype) for dtype in INTEGER_TYPES]
    return next(info.dtype for info in candidates if info.min <= low and high <= info.max)


def get_c_type(dtype: np.dtype) -> str:
    """Return the name of a NumPy type in C."""
    return "float" if dtype.kind == "f" else f"{dtype}_t"


def count_bits_per_element(values: np.ndarray) -> int:
    """Return the width at which `ConstantPool.add` packs `values`; 0 if they are all equal."""
    if not values.size or values.min() == values.max():
        return 0
    if values.dtype.kind != "f":
        for bits in PACKED_BIT_WIDTHS:
            if int(values.max()) - int(values.min()) < 1 << bits:
                return bits
    return 8 * get_narrowest_dtype(values).itemsize


def format_read(dtype: np.dtype, pointer: str) -> str:
    """Return the expression that loads an element from flash, as int32_t or float."""
    return f"READ_{dtype.name.upper()}({pointer})"


class ConstantPool:
    """The array definitions of one layer. Their names end in the layer's number."""

    def __init__(self, layer_number: int) -> None:
        self.layer_number = layer_number
        self.definitions: list[str] = []
        self.byte_count = 0

    def add(self, name: str, values: np.ndarray, allow_packing: bool = False) -> ElementReader:
        """Store `values` in flat order. If they are all equal, they become a literal."""
        bits = count_bits_per_element(values)
        if bits == 0:
            literal = format_number(values.flat[0] if values.size else values.dtype.type(0))
            return lambda index: literal
        if allow_packing and bits in PACKED_BIT_WIDTHS:
            return self._add_packed(name, values.ravel(), bits)
        dtype = get_narrowest_dtype(values)
        array = self.define_array(name, values.astype(dtype))
        return lambda index: format_read(dtype, f"&{array}[{index}]")

    def define_array(self, name: str, values: np.ndarray) -> str:
        """Store `values` in their own dtype, and return the array's identifier."""
        identifier = f"{name}{self.layer_number}"
        if values.dtype == np.uint32:  # packed fields
            literals = [f"0x{value:08x}" for value in values.flat]
        else:
            literals = [format_number(value) for value in values.flat]
        row_length = (LINE_WIDTH - len(INDENT)) // (max(map(len, literals)) + len(", "))
        rows = [
            f"{INDENT}{', '.join(literals[start : start + row_length])},"
            for start in range(0, len(literals), row_length)
        ]
        declaration = f"static const {get_c_type(values.dtype)} {identifier}[{len(literals)}]"
        self.definitions.append("\n".join([f"{declaration} IN_FLASH = {{", *rows, "};"]))
        self.byte_count += values.nbytes
        return identifier

    def _add_packed(self, name: str, values: np.ndarray, bits: int) -> ElementReader:
        """Store each value less the minimum, several to a byte, from the low bits up."""
        minimum = int(values.min())
        fields_per_byte = 8 // bits
        fields = np.pad(values - minimum, (0, -len(values) % fields_per_byte))
        shifted = fields.reshape(-1, fields_per_byte) << bits * np.arange(fields_per_byte)
        array = self.define_array(name, shifted.sum(axis=1).astype(np.uint8))

        def read_element(index: Expression) -> str:
            field = f"read_{bits}_bits({array}, {index})"
            return f"({format_sum((field, 1), constant=minimum)})" if minimum else field

        return read_element
