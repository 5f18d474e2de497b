"""Builds small ONNX graphs, and compares their imports with ONNX's reference evaluator."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import mnistlm


class Graph:
    """A graph with the input "x". `graph.Relu(x)` appends a node and returns its output's name."""

    def __init__(self, *input_shape, opset=17, dtype=np.float32, seed=0):
        self.input_shape = input_shape
        self.opset = opset
        self.dtype = np.dtype(dtype)
        self.rng = np.random.default_rng(seed)
        self.nodes = []
        self.initializers = []

    def __getattr__(self, op_type):
        def add_node(*inputs, **attributes):
            names = [item if isinstance(item, str) else self.add_constant(item) for item in inputs]
            name = f"{op_type.lower()}{len(self.nodes)}"
            self.nodes.append(helper.make_node(op_type, names, [f"{name}:0"], name, **attributes))
            return f"{name}:0"

        return add_node

    @property
    def float_dtype(self):
        return self.dtype if self.dtype.kind == "f" else np.dtype(np.float32)

    def add_constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.float_dtype) if array.dtype.kind == "f" else array
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def draw(self, *shape):
        return self.rng.normal(0, 0.5, shape)

    def add_conv(self, x, *weight_shape, **attributes):
        return self.Conv(x, self.draw(*weight_shape), self.draw(weight_shape[0]), **attributes)

    def add_batch_norm(self, x, channels):
        gain, bias, mean = self.draw(3, channels)
        return self.BatchNormalization(x, gain, bias, mean, self.rng.uniform(0.5, 2, channels))

    def add_classifier(self, x, class_count=3):
        """Flatten `x` and add a dense layer."""
        feature_count = self.evaluate(np.zeros(self.batch_shape), x)[0].size
        weight = self.draw(class_count, feature_count)
        return self.Gemm(self.Flatten(x), weight, self.draw(class_count), transB=1)

    @property
    def batch_shape(self):
        return [1 if isinstance(size, str) else size for size in self.input_shape]

    def build(self, output=None):
        input_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        output_type = helper.np_dtype_to_tensor_dtype(self.float_dtype)
        output = output or self.nodes[-1].output[0]
        inputs = [helper.make_tensor_value_info("x", input_type, self.input_shape)]
        outputs = [helper.make_tensor_value_info(output, output_type, ["N", "classes"])]
        graph = helper.make_graph(self.nodes, "test", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def evaluate(self, values, output=None):
        evaluator = ReferenceEvaluator(self.build(output))
        return evaluator.run(None, {"x": values.astype(self.dtype)})[0]

    def save(self, directory, **save_options):
        path = directory / "net.onnx"
        onnx.save(self.build(), path, **save_options)
        return path

    def import_model(self, directory, **options):
        return mnistlm.import_model(self.save(directory), **options)


def list_layers(model):
    """Return each layer's type, with its activation unless that is linear."""
    return [
        " ".join([layer["type"], layer.get("activation", "linear")]).removesuffix(" linear")
        for layer in model.spec["layers"]
    ]


def draw_images(model, count=4):
    return np.random.default_rng(1).integers(0, 256, (count, *model.model.preparation.shape), "u1")


def compute_logits(model, images):
    last_name = model.spec["layers"][-1]["name"]
    return model.activations(images, last_name, prepare="none")[last_name].reshape(len(images), -1)
