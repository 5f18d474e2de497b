"""The engine's public interface. Weights go in and out as arrays named as in a model file.

    InferenceSession      scores, losses and activations of a network with fixed weights
    SlidingWindowSession  the same for a CTC network, on text lines of any width
    IntegerSession        scores and integer outputs of a quantized network
    TrainingSession       optimizer steps on a network's weights
    CurvatureSession      gradients, Hessian diagonals and Hessian-vector products
    HessianEstimator      the estimates that set the step sizes in training
    LineRasterizer        synthetic text lines, from their layouts

`compiler/` turns a network into a plan of kernel calls, `runtime/` links and runs plans, and
`kernels/` holds the kernels' source.
"""

from mnistlm.engine.compiler.cost_model import count_training_blocks, trains_in_bfloat16
from mnistlm.engine.compiler.integer.ir import DeslantSpec, IntegerLayerSpec, IntegerNetworkSpec
from mnistlm.engine.compiler.plan_printer import format_plan
from mnistlm.engine.curvature_product import DEFAULT_CACHE_BYTES, CurvatureProduct
from mnistlm.engine.curvature_session import CurvatureSession
from mnistlm.engine.hessian_estimator import DiagonalEstimator, HessianEstimate, HessianEstimator
from mnistlm.engine.inference_session import ForwardResult, InferenceSession
from mnistlm.engine.integer_session import IntegerSession
from mnistlm.engine.kronecker_estimator import KroneckerEstimator, list_normalized_tensors
from mnistlm.engine.kronecker_layout import (
    Factor,
    LayerFactors,
    list_factors,
    plan_layer_factors,
    plan_training_factors,
)
from mnistlm.engine.line_rasterizer import LineRasterizer
from mnistlm.engine.reparameterization import to_model_tensors
from mnistlm.engine.runtime.kernel_cache import load_kernels
from mnistlm.engine.runtime.samples import Samples
from mnistlm.engine.sliding_window_session import SlidingWindowSession
from mnistlm.engine.training_session import (
    OptimizerConfig,
    SessionState,
    StepParameters,
    TrainingSession,
)
from mnistlm.engine.weight_layout import Tensors, get_center_shapes, get_training_masks

__all__ = [
    "DEFAULT_CACHE_BYTES",
    "CurvatureProduct",
    "CurvatureSession",
    "DeslantSpec",
    "DiagonalEstimator",
    "Factor",
    "ForwardResult",
    "HessianEstimate",
    "HessianEstimator",
    "InferenceSession",
    "IntegerLayerSpec",
    "IntegerNetworkSpec",
    "IntegerSession",
    "KroneckerEstimator",
    "LayerFactors",
    "LineRasterizer",
    "OptimizerConfig",
    "Samples",
    "SessionState",
    "SlidingWindowSession",
    "StepParameters",
    "Tensors",
    "TrainingSession",
    "count_training_blocks",
    "format_plan",
    "get_center_shapes",
    "get_training_masks",
    "list_factors",
    "list_normalized_tensors",
    "load_kernels",
    "plan_layer_factors",
    "plan_training_factors",
    "to_model_tensors",
    "trains_in_bfloat16",
]
