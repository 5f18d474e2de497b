"""The source of the compiled kernels. Only the compiler subprocess (`__main__`) imports it.

Every kernel argument is an int64: a byte address or an integer. Kernels check no bounds, allocate
nothing and raise nothing. In their docstrings, `vector [a, b]` is an array of SIMD vectors of LANES
float32; a `*_stride` or a `size` is in bytes; and an offset table holds int32 byte offsets.
"""
