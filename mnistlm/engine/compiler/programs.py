"""Compiles the programs for inference and training."""

from dataclasses import replace
from math import prod

import numpy as np
from msgspec import Struct

from mnistlm.engine import abi
from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.cost_model import (
    BATCH_NORM_BLOCK_SIZE,
    CompileOptions,
    partition_batch,
    trains_in_bfloat16,
)
from mnistlm.engine.compiler.gradient_sinks import GradientSink
from mnistlm.engine.compiler.graph import StageGraph
from mnistlm.engine.compiler.input_pipeline import emit_input_pipeline
from mnistlm.engine.compiler.ir import Tensor
from mnistlm.engine.compiler.loss_heads import emit_loss_head
from mnistlm.engine.compiler.lowering import LoweringContext
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.stages.batch_norm import BatchNorm
from mnistlm.engine.compiler.stages.elementwise import Center
from mnistlm.engine.ops import wrap_array
from mnistlm.engine.runtime.executor import LaunchConfig, Program, make_step_coefficients
from mnistlm.engine.runtime.samples import Samples
from mnistlm.engine.target import LANES
from mnistlm.engine.weight_layout import Tensors, WeightLayout
from mnistlm.spec import Net

INFERENCE_BATCH_SIZE = 4 * LANES  # the batch size for which forward programs choose their block


class Probe(Struct, frozen=True):
    """A program whose result rows are the concatenation of some named arrays."""

    program: Program
    shapes: dict[str, tuple[int, ...]]  # for one sample

    def run(self, samples: Samples, severity: float, threads: int) -> Tensors:
        """Return each array as [sample, *shape]. `severity` scales the augmentation."""
        rows = self.program.run(samples, make_step_coefficients(severity), threads)
        ends = np.cumsum([prod(shape) for shape in self.shapes.values()])
        parts = np.split(rows, ends[:-1], axis=1)
        return {
            name: part.reshape(-1, *shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }


class Compiler:
    """Compiles programs for one network and one image size.

    `weights` is always a row of `layout.allocate_rows`. A program refers to the arrays that it is
    compiled with, so it sees later changes to them.
    """

    def __init__(self, net: Net, image_size: tuple[int, int], training: bool = False) -> None:
        """With `training`, the layout includes centers and batch normalization parameters."""
        net.validate_image_size(image_size)
        self.net = net
        self.training = training
        self.layout = WeightLayout(net, training)
        self.image_shape = image_size if net.channels == 1 else (*image_size, net.channels)
        self._image_size = image_size
        self._has_batch_norm = bool(self.layout.batch_norm_regions)

    def emit_forward(
        self, weights: np.ndarray, options: CompileOptions, batch_size: int
    ) -> StageGraph:
        """Start a plan, and emit the input pipeline and the layers, without the loss head."""
        assert weights.dtype == np.float32
        assert weights.shape == (self.layout.size,)
        if options.pad_blocks:
            batch_size = BATCH_NORM_BLOCK_SIZE
        partition = partition_batch(self.net, batch_size, options.batch_norm, options.allow_staging)
        builder = PlanBuilder(*partition)
        x = emit_input_pipeline(builder, self.net, self._image_size, options.augment)
        context = LoweringContext(self.net, self.layout, options, partition)
        return StageGraph(builder, context, wrap_array(weights, "weights"), x)

    def compile_inference(
        self, weights: np.ndarray, batch_size: int = INFERENCE_BATCH_SIZE
    ) -> Program:
        """Result rows hold the loss, the prediction and the scores."""
        graph = self.emit_forward(weights, CompileOptions(allow_winograd=True), batch_size)
        head = emit_loss_head(graph.builder, self.net, graph.features)
        result_size = graph.builder.emit_store_results(head.scores, abi.RESULT_SCORES)
        return self._link_forward(graph.builder, result_size)

    def compile_evaluation(
        self, weights: np.ndarray, augment: bool = False, dropout: bool = False
    ) -> Program:
        """Result rows hold the loss and the prediction. Batch normalization must be folded."""
        options = CompileOptions(augment=augment, dropout=dropout, allow_winograd=True)
        graph = self.emit_forward(weights, options, INFERENCE_BATCH_SIZE)
        emit_loss_head(graph.builder, self.net, graph.features)
        return self._link_forward(graph.builder, abi.RESULT_SCORES)

    def compile_training_forward(
        self, weights: np.ndarray, augment: bool, pad_blocks: bool
    ) -> Program:
        """The forward pass of a training step. Result rows hold the loss and the prediction."""
        if not self._has_batch_norm:
            return self.compile_evaluation(weights, augment, dropout=True)
        graph = self._emit_batch_norm_forward(weights, augment, pad_blocks)
        emit_loss_head(graph.builder, self.net, graph.features)
        return self._link_forward(graph.builder, abi.RESULT_SCORES, pad_blocks)

    def compile_activation_probe(
        self, weights: np.ndarray, augment: bool, layer_names: tuple[str, ...] = ()
    ) -> Probe:
        """Probe the outputs of `layer_names`; by default the input and all layers but an rbf."""
        options = CompileOptions(augment=augment, keep_layer_outputs=True)
        graph = self.emit_forward(weights, options, LANES)
        rbf_names = {node.name for node in self.net.nodes if node.codes is not None}
        names = layer_names or [name for name in graph.layer_outputs if name not in rbf_names]
        tensors = {name: graph.layer_outputs[name].y for name in names}
        return self._link_probe(graph.builder, tensors)

    def compile_uncentered_input_probe(self, weights: np.ndarray, augment: bool) -> Probe:
        """Probe the input of each centered layer, before its centers are subtracted."""
        graph = self.emit_forward(weights, CompileOptions(augment=augment), LANES)
        tensors = {name: stage.x for name, stage in graph.get_stages(Center).items()}
        return self._link_probe(graph.builder, tensors)

    def compile_moment_probe(self, weights: np.ndarray, augment: bool) -> Probe:
        """Probe each batch-normalized layer's [channel, (mean, variance)].

        A block is BATCH_NORM_BLOCK_SIZE samples, and its moments are in its first sample's row.
        """
        graph = self._emit_batch_norm_forward(weights, augment, pad_blocks=False)
        shapes: dict[str, tuple[int, ...]] = {}
        end = 0
        for name, stage in graph.get_stages(BatchNorm).items():
            shapes[name] = stage.x.shape[0], 2
            end = graph.builder.emit_store_results(stage.emit_moments_to_rows(), end)
        return Probe(self._link_forward(graph.builder, end), shapes)

    def compile_feature_probe(self, weights: np.ndarray, augment: bool) -> Probe:
        """Probe "features", the input of the loss head, as the derivative programs compute it."""
        graph = self.emit_forward(
            weights, self.get_derivative_options(augment), INFERENCE_BATCH_SIZE
        )
        return self._link_probe(graph.builder, {"features": graph.features})

    def get_derivative_options(self, augment: bool) -> CompileOptions:
        """Outside training, derivatives are exact: no dropout, no Winograd, no layer left out."""
        return CompileOptions(
            augment=augment,
            dropout=self.training,
            skip_frozen=self.training,
            allow_winograd=self.training,
        )

    def emit_training_step(
        self,
        weights: np.ndarray,
        sink: GradientSink,
        batch_size: int,
        augment: bool,
        logit_offsets: np.ndarray | None = None,
        pad_blocks: bool = False,
    ) -> StageGraph:
        """Emit a forward pass, a backward pass, and the update phase that feeds `sink`."""
        options = CompileOptions(
            BackwardPass,
            augment=augment,
            dropout=True,
            batch_norm=self._has_batch_norm,
            pad_blocks=pad_blocks,
            skip_frozen=True,
        )
        if not sink.is_asynchronous:  # these need a barrier at which no thread changes the weights
            bfloat16 = trains_in_bfloat16(self.net)
            options = replace(options, allow_winograd=True, allow_staging=True, bfloat16=bfloat16)
        graph = self.emit_forward(weights, options, batch_size)
        smoothing = self.net.spec.train.label_smoothing
        head = emit_loss_head(graph.builder, self.net, graph.features, smoothing, logit_offsets)
        backward = BackwardPass(graph.builder, graph.weights)
        graph.emit_backward(graph.output, head.emit_backward(), backward)
        backward.emit_update_phase(sink)
        return graph

    def compile_training_step(
        self,
        weights: np.ndarray,
        sink: GradientSink,
        batch_size: int,
        augment: bool,
        logit_offsets: np.ndarray | None = None,
        pad_blocks: bool = False,
    ) -> Program:
        """Result rows hold the loss and the prediction. For `pad_blocks` see `cost_model`."""
        graph = self.emit_training_step(
            weights, sink, batch_size, augment, logit_offsets, pad_blocks
        )
        launch = LaunchConfig(
            batch_size,
            self.image_shape,
            abi.RESULT_SCORES,
            independent_steps=sink.is_asynchronous,
            updates_weights=True,
            balance_blocks=self._has_batch_norm,
            pad_with_random_samples=pad_blocks,
        )
        return Program(graph.builder.build(), launch)

    def _emit_batch_norm_forward(
        self, weights: np.ndarray, augment: bool, pad_blocks: bool
    ) -> StageGraph:
        options = CompileOptions(
            augment=augment,
            dropout=True,
            batch_norm=True,
            pad_blocks=pad_blocks,
            allow_winograd=True,
        )
        return self.emit_forward(weights, options, BATCH_NORM_BLOCK_SIZE)

    def _link_probe(self, builder: PlanBuilder, tensors: dict[str, Tensor]) -> Probe:
        end = 0
        for tensor in tensors.values():
            end = builder.emit_store_results(builder.emit_tensor_to_rows(tensor), end)
        shapes: dict[str, tuple[int, ...]] = {name: x.shape for name, x in tensors.items()}
        return Probe(self._link_forward(builder, end), shapes)

    def _link_forward(
        self, builder: PlanBuilder, result_size: int, pad_blocks: bool = False
    ) -> Program:
        """Link a plan with no batch phase: each block is a step, which any thread may take."""
        builder.block_count = 1
        launch = LaunchConfig(
            builder.block.sample_count,
            self.image_shape,
            result_size,
            independent_steps=True,
            pad_with_random_samples=pad_blocks,
        )
        return Program(builder.build(), launch)
