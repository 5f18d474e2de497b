"""Op validation, the kernel catalog and the memory planner."""

from itertools import combinations

import numpy as np
import pytest

from mnistlm.engine import abi
from mnistlm.engine.kernel_catalog import CompilationUnit, find_compilation_unit
from mnistlm.engine.ops import Buffer, BufferRef, Op
from mnistlm.engine.runtime.kernel_cache import fetch_object_files, get_kernel
from mnistlm.engine.runtime.memory_planner import (
    MIN_SHARED_BUFFER_BYTES,
    assign_offsets,
    compute_live_ranges,
)


@pytest.mark.parametrize("unit", CompilationUnit)
def test_catalog_finds_unit_of_every_compiled_kernel(unit):
    names = [name for object_file in fetch_object_files(unit) for name in object_file.signatures]
    assert set(map(find_compilation_unit, names)) == {unit}


def test_op_rejects_arguments_that_do_not_match_signature():
    ref = BufferRef(Buffer("x", abi.SPACE_SCRATCH, 64))
    with pytest.raises(TypeError, match=r"copy\(out, x, size\) takes 3 arguments, got 2"):
        Op(get_kernel("copy"), (ref, ref))
    with pytest.raises(TypeError, match="x must be an address, got None"):
        Op(get_kernel("copy"), (ref, None, 64))


@pytest.mark.parametrize("seed", range(10))
def test_memory_planner_never_overlaps_live_buffers(seed):
    rng = np.random.default_rng(seed)
    sizes = MIN_SHARED_BUFFER_BYTES // 2 * rng.integers(1, 9, 30)
    buffers = [
        Buffer(str(index), abi.SPACE_SCRATCH, int(size), needs_zeros=rng.random() < 0.2)
        for index, size in enumerate(sizes)
    ]
    # Each op writes one buffer, and reads one of the few before it.
    task = []
    for index, buffer in enumerate(buffers):
        source = buffers[max(index - rng.integers(1, 5), 0)]
        task.append(Op(get_kernel("copy"), (BufferRef(buffer), BufferRef(source), 0)))
    offsets = assign_offsets(compute_live_ranges([task]))

    def list_uses(buffer):
        return [i for i, op in enumerate(task) if BufferRef(buffer) in op.arguments]

    sharing_pairs = [
        (first, second)
        for first, second in combinations(buffers, 2)
        if offsets[first] < offsets[second] + second.size
        if offsets[second] < offsets[first] + first.size
    ]
    assert sharing_pairs
    for first, second in sharing_pairs:
        assert not first.needs_zeros
        assert not second.needs_zeros
        assert max(list_uses(first)) < min(list_uses(second))
