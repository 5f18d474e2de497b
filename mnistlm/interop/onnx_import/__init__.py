"""Builds a model's spec and weights from an ONNX graph.

`interpreter` runs the graph on one symbolic sample. A value is either a constant array, or a
`TensorView`: the output of an `Operation` in some layout. Transposes and reshapes change only the
view, so no exporter's patterns are matched. `fusion` merges the operations into layers,
`spec_builder` writes those as a spec, and `verification` compares the model with ONNX Runtime.
"""

from mnistlm.interop.onnx_import.importer import import_onnx
from mnistlm.interop.onnx_import.model_loading import export_module, read_onnx_file

__all__ = ["export_module", "import_onnx", "read_onnx_file"]
