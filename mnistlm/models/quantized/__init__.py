"""Models that compute in integers.

quant_params   scales and zero points, activation lookup tables, and fixed-point shifts
layers         each layer's integer constants, which define the integer network
lowering       passes those layers to the engine; the C export generates the same computation
model          `QuantizedModel`, which predicts with the integer network
serialization  int8 weights and their scales in a model file
"""

from mnistlm.models.quantized.model import QuantConfig, QuantizedModel, dequantize_model

__all__ = ["QuantConfig", "QuantizedModel", "dequantize_model"]
