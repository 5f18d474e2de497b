"""Elementwise kernels. Every operand is `size` bytes of vectors, and `out` may be an input."""

from mnistlm.engine.abi import Address
from mnistlm.engine.kernels.simd import (
    IntVector,
    get_relu_bound,
    inline,
    kernel,
    load,
    load_ints,
    maximum,
    store,
    store_ints,
)
from mnistlm.engine.target import VECTOR_BYTES


@kernel
def fill(out: Address, size: int, value: int) -> None:
    """out = value, converted to float32."""
    for address in range(out, out + size, VECTOR_BYTES):
        store(address, value)


@kernel
def copy(out: Address, x: Address, size: int) -> None:
    """out = x."""
    for offset in range(0, size, VECTOR_BYTES):
        store(out + offset, load(x + offset))


@kernel
def add(out: Address, x: Address, y: Address, size: int, fuse_relu: int) -> None:
    """out = x + y, followed by a ReLU if `fuse_relu`."""
    lower_bound = get_relu_bound(fuse_relu)
    for offset in range(0, size, VECTOR_BYTES):
        store(out + offset, maximum(lower_bound, load(x + offset) + load(y + offset)))


@kernel
def multiply(out: Address, x: Address, y: Address, size: int, accumulate: int) -> None:
    """out = x · y; or if `accumulate`, out += x · y."""
    for offset in range(0, size, VECTOR_BYTES):
        product = load(x + offset) * load(y + offset)
        store(out + offset, load(out + offset) + product if accumulate else product)


@inline
def round_to_bfloat16(bits: IntVector) -> IntVector:
    """Return the upper 16 bits of each float32, rounded to nearest with ties to even."""
    is_odd = (bits >> 16) & 1
    return (bits + 0x7FFF + is_odd) >> 16


@kernel
def pack_bfloat16(out: Address, x: Address, size: int, pair_stride: int) -> None:
    """Pack two bfloat16 into each 32 bits of `out`.

    The low half is x at the same offset, and the high half is x `pair_stride` bytes later.
    """
    for offset in range(0, size, VECTOR_BYTES):
        low = round_to_bfloat16(load_ints(x + offset))
        high = round_to_bfloat16(load_ints(x + offset + pair_stride))
        store_ints(out + offset, low + (high << 16))
