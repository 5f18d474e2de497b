"""Exports a model as a TFLite file: float32, or int8 for a quantized model.

builder         the flatbuffer, and the operators that both graphs use
layout          NHWC order, and layers that become dense matrices
float_graph     the float32 graph
int8_graph      the int8 graph, layer by layer
int8_linear     integer linear maps as int8 convolutions
int8_logits     an 8-bit output with the argmax of the wide logits
requantization  biases and multipliers that make TFLite round as mnistlm does
model_file      the whole file, and running it with LiteRT
"""

from mnistlm.interop.tflite_export.model_file import (
    TfliteFile,
    run_tflite,
    serialize_tflite,
    verify_tflite,
)

__all__ = ["TfliteFile", "run_tflite", "serialize_tflite", "verify_tflite"]
