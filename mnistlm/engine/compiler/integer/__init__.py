"""Compiles the forward pass of a quantized network, in exact integer arithmetic.

    ir       the network's constants, and the layout of its tensors
    matrix   convolutions and dense layers, directly or by Winograd's method
    layers   the accumulators of every other operation, and requantization
    network  the input, the order of the layers, and the result rows

The SIMD lanes always hold channels.
"""
