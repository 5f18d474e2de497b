"""C functions that compute several filters' dot products with one window of an input.

A window is `rows` runs of `length` consecutive elements, with `skip` elements between runs. The
weights of the filters are interleaved, so that a kernel reads them in sequence.

The packed kernel takes uint8 inputs four at a time. For inputs x0..x3 each filter has the int16
weights w0, w2, w1, w3, which is the pairing that Arm's UXTB16 and SMLAD instructions need. In flash
they are packed into uint32 words, and `unpack_N_bits` expands them once for each group of filters.
"""

from typing import NamedTuple

import numpy as np

from mnistlm.interop.c_export.constants import format_read, get_c_type
from mnistlm.interop.c_export.syntax import INDENT, Statements, format_block, format_function

INPUTS_PER_WORD = 4
WEIGHT_ORDER = [0, 2, 1, 3]
WEIGHT_BIT_WIDTHS = (2, 4, 8)
WORD_BITS = 32
HALF_WORD_BITS = 16


class CFunction(NamedTuple):
    """A generated function, which several layers may share."""

    name: str
    definition: str


def get_weight_bit_width(weights: np.ndarray) -> int:
    """Return the narrowest two's-complement field that holds every weight."""
    magnitude = max(int(weights.max()) + 1, -int(weights.min()))
    return next(bits for bits in WEIGHT_BIT_WIDTHS if magnitude <= 1 << (bits - 1))


def pack_weights(blocks: np.ndarray, bits: int) -> np.ndarray:
    """Pack weights [block, filter, input] as uint32 [block, word].

    The input count is a multiple of INPUTS_PER_WORD. Pair j of a word has one weight in field j
    of the low half, and the other in field j of the high half.
    """
    block_count, filter_count, _ = blocks.shape
    quads = blocks.reshape(block_count, filter_count, -1, INPUTS_PER_WORD)[..., WEIGHT_ORDER]
    sequence = quads.transpose(0, 2, 1, 3).reshape(block_count, -1)
    pairs_per_word = HALF_WORD_BITS // bits
    sequence = np.pad(sequence, [(0, 0), (0, -sequence.shape[1] % (2 * pairs_per_word))])
    fields = sequence.reshape(block_count, -1, pairs_per_word, 2) & ((1 << bits) - 1)
    shifts = bits * np.arange(pairs_per_word)[:, None] + [0, HALF_WORD_BITS]
    return (fields << shifts).sum(axis=(2, 3)).astype(np.uint32)


def generate_unpack_function(bits: int) -> CFunction:
    """Return the function that expands the words of `pack_weights` to int16."""
    name = f"unpack_{bits}_bits"
    pair_count = HALF_WORD_BITS // bits
    sign_bit = 1 << (bits - 1)
    field_mask = (1 << bits) - 1
    sign_bits = sum(sign_bit << shift for shift in range(0, WORD_BITS, bits))
    pair_mask, pair_offset = (f"0x{value * 0x10001:08x}" for value in (field_mask, sign_bit))
    flip_signs = f"word ^= 0x{sign_bits:08x}; /* so that each field is unsigned */"
    dsp_body, portable_body = [flip_signs], [flip_signs]
    for pair in range(pair_count):
        fields = f"(int32_t)((word >> {bits * pair}) & {pair_mask})"
        dsp_body.append(f"((aliased_word *)weights)[{pair}] = __ssub16({fields}, {pair_offset});")
        for half in range(2):
            field = f"(int16_t)((word >> {bits * pair + HALF_WORD_BITS * half}) & {field_mask})"
            portable_body.append(f"weights[{2 * pair + half}] = (int16_t)({field} - {sign_bit});")
    if bits == 8:
        dsp_body = [
            "((aliased_word *)weights)[0] = __sxtb16((int32_t)word);",
            "((aliased_word *)weights)[1] = __sxtb16((int32_t)(word >> 8));",
        ]
    loop_body = [
        f"uint32_t word = {format_read(np.dtype(np.uint32), 'packed++')};",
        *_select_by_dsp(dsp_body, portable_body),
        f"weights += {2 * pair_count};",
    ]
    body = ["const uint32_t *end = packed + count;", *_format_do_while(loop_body, "packed != end")]
    signature = f"static void {name}(const uint32_t *packed, int32_t count, int16_t *weights)"
    return CFunction(name, format_function(signature, body))


def generate_packed_dot_function(filter_count: int) -> CFunction:
    """Return the kernel for uint8 inputs and unpacked weights. `length` is a multiple of 4."""
    dsp_body = ["int32_t even, odd, low, high;", "LOAD_INPUT_PAIRS(even, odd, x);"]
    portable_body = ["int32_t x0 = x[0], x1 = x[1], x2 = x[2], x3 = x[3];", "x += 4;"]
    for index in range(filter_count):
        dsp_body.append("LOAD_WEIGHT_PAIRS(low, high, w);")
        dsp_body.append(f"sum{index} = __smlad(odd, high, __smlad(even, low, sum{index}));")
        products = (
            f"x{input_index} * w[{INPUTS_PER_WORD * index + position}]"
            for position, input_index in enumerate(WEIGHT_ORDER)
        )
        portable_body.append(f"sum{index} += {' + '.join(products)};")
    portable_body.append(f"w += {INPUTS_PER_WORD * filter_count};")
    inner_loop = _select_by_dsp(dsp_body, portable_body)
    name = f"dot_{filter_count}"
    return _generate_dot_function(name, filter_count, "uint8_t", "int16_t", "int32_t", inner_loop)


def generate_direct_dot_function(
    filter_count: int, input_type: str, weight_dtype: np.dtype, sum_type: str
) -> CFunction:
    """Return the kernel for other input types, which reads its weights from flash."""
    inner_loop = [f"{sum_type} value = *x++;"]
    for index in range(filter_count):
        inner_loop.append(f"sum{index} += value * {format_read(weight_dtype, f'&w[{index}]')};")
    inner_loop.append(f"w += {filter_count};")
    name = f"dot_{filter_count}_{weight_dtype.name}"
    weight_type = get_c_type(weight_dtype)
    return _generate_dot_function(name, filter_count, input_type, weight_type, sum_type, inner_loop)


def _generate_dot_function(
    name: str,
    filter_count: int,
    input_type: str,
    weight_type: str,
    sum_type: str,
    inner_loop: Statements,
) -> CFunction:
    indices = range(filter_count)
    row_loop = [
        f"const {input_type} *end = x + length;",
        *_format_do_while(inner_loop, "x != end"),
        "if (--rows == 0) break;",
        "x += skip;",
    ]
    body = [
        *(f"{sum_type} sum{index} = initial[{index}];" for index in indices),
        *format_block("for (;;)", row_loop),
        *(f"sums[{index}] = sum{index};" for index in indices),
    ]
    signature = (
        f"static NO_INLINE void {name}(const {input_type} *x, const {weight_type} *w,\n"
        f"{INDENT}const {sum_type} *initial, {sum_type} *sums, "
        "int32_t rows, int32_t length, int32_t skip)"
    )
    return CFunction(name, format_function(signature, body))


def _select_by_dsp(dsp_body: Statements, portable_body: Statements) -> Statements:
    return ["#if USE_ARM_DSP", *dsp_body, "#else", *portable_body, "#endif"]


def _format_do_while(body: Statements, condition: str) -> Statements:
    return ["do {", *(INDENT + line for line in body), f"}} while ({condition});"]
