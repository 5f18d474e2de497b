"""Dropout masks, and the counter-based random number generator that augmentation also uses."""

from mnistlm.engine import abi
from mnistlm.engine.abi import INT32_BYTES, Address
from mnistlm.engine.kernels.simd import (
    FloatVector,
    IntVector,
    as_float32,
    as_int32,
    get_record,
    inline,
    kernel,
    load_ints,
    select_if_greater,
    splat,
    store,
    to_floats,
)
from mnistlm.engine.target import LANES, VECTOR_BYTES


@inline
def mix_bits(x: IntVector) -> IntVector:
    """Apply MurmurHash3's 32-bit finalizer, in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@inline
def sample_uniform(counters: IntVector, key_low: IntVector, key_high: IntVector) -> FloatVector:
    """Return 24-bit uniform numbers in [0, 1) that depend only on the counter and a 64-bit key."""
    bits = mix_bits(mix_bits(counters ^ key_low) + key_high)
    return to_floats(bits >> 8) * (1.0 / (1 << 24))


@kernel
def sample_dropout_mask(
    mask: Address,
    table: Address,
    count: int,
    keys: Address,
    records: Address,
    samples_per_lane: int,
    rate: Address,
) -> None:
    """Write 0 with probability `rate`, and otherwise 1 / (1 − rate), for one group of samples.

    mask:  `count` vectors, at the offsets in `table`
    table: int32 [count] offsets, followed by int32 [count, lane] unit ids, the RNG's counters
    keys:  workspace, int32 [2, lane]
    rate:  float32 [1]
    samples_per_lane: 1 if the lanes hold consecutive samples, and 0 if they hold one sample's units
    """
    for lane in range(LANES):
        key = get_record(records, lane * samples_per_lane)[abi.RECORD_RNG_KEY]
        as_int32(keys)[lane] = key
        as_int32(keys)[LANES + lane] = key >> 32
    key_low = load_ints(keys)
    key_high = load_ints(keys + VECTOR_BYTES)
    drop_rate = splat(as_float32(rate)[0])
    scale = 1.0 / (1.0 - drop_rate)
    unit_ids = table + count * INT32_BYTES
    for index in range(count):
        uniform = sample_uniform(load_ints(unit_ids + index * VECTOR_BYTES), key_low, key_high)
        store(mask + as_int32(table)[index], select_if_greater(drop_rate, uniform, 0.0, scale))
