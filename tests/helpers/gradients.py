"""Gradients from the compiler's training step, which the engine's facade does not expose."""

from mnistlm.engine import abi
from mnistlm.engine.compiler.gradient_sinks import GradientAccumulator
from mnistlm.engine.compiler.programs import Compiler
from mnistlm.engine.runtime.executor import make_step_coefficients


def compute_gradient_sum(problem, batch_size, training=False, centers=None, threads=2):
    """Return the gradient that training passes to the optimizer, and each sample's loss.

    The gradient is summed over all samples. `training` enables centering and batch normalization.
    """
    compiler = Compiler(problem.net, problem.image_size, training)
    layout = compiler.layout
    weights, gradient = layout.allocate_rows(2)
    layout.pack(problem.tensors, weights)
    layout.pack_centers(centers or {}, weights)
    sink = GradientAccumulator(gradient)
    program = compiler.compile_training_step(weights, sink, batch_size, False)
    results = program.run(problem.samples, make_step_coefficients(), threads)
    return layout.unpack(gradient), results[:, abi.RESULT_LOSS]
