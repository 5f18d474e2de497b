"""Conversion of models to and from other formats: ONNX, C, PyTorch and .nnt."""
