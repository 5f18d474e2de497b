"""The Hessian H of each loss with respect to the network's features, for each sample.

`features` is always float64 [sample, feature]; see `compiler/loss_heads.py`. A square root of H is
a matrix S with H = S·Sᵀ, and is stored transposed, as [column, feature]. No method forms a matrix
that is quadratic in the number of classes.
"""

from math import prod

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.compiler.ir import SampleRows
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import SAMPLE_RECORDS
from mnistlm.spec import Net

CHOLESKY_JITTER = 1e-12  # relative to the trace; it lets a singular matrix be factorized


class LossHessian:
    def __init__(self, net: Net) -> None:
        self.net = net
        output = net.nodes[-1]
        self.feature_count = prod(output.input_shape if net.loss.requires_rbf else output.shape)
        self.root_column_count = self.feature_count
        self.product_operand_count = self.feature_count  # for each sample

    def compute_diagonal(self, features: np.ndarray) -> np.ndarray:
        """Return diag(H) as [sample, feature]."""
        raise NotImplementedError

    def mix_root_columns(self, features: np.ndarray, mixing: np.ndarray) -> np.ndarray:
        """Return linear combinations of the columns of S, as [sample, combination, feature].

        `mixing` is [sample or 1, combination, column].
        """
        raise NotImplementedError

    def compute_pullback(self, sample_features: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return weightᵀ·H·weight for one sample's [feature] and a `weight` [feature, input].

        Only the losses that can follow a dense output layer implement it.
        """
        raise NotImplementedError

    def compute_product_operands(self, features: np.ndarray) -> np.ndarray:
        """Return [sample, ...]: what `emit_product` reads from each sample's result row."""
        raise NotImplementedError

    def emit_product(self, builder: PlanBuilder, output: SampleRows, vector: SampleRows) -> None:
        """Emit `output` = H·`vector`."""
        raise NotImplementedError


class DiagonalHessian(LossHessian):
    """For a loss that is a sum over the features."""

    def mix_root_columns(self, features: np.ndarray, mixing: np.ndarray) -> np.ndarray:
        return np.sqrt(self.compute_diagonal(features))[:, None] * mixing

    def compute_pullback(self, sample_features: np.ndarray, weight: np.ndarray) -> np.ndarray:
        scaled = np.sqrt(self.compute_diagonal(sample_features))[:, None] * weight
        return scaled.T @ scaled

    def compute_product_operands(self, features: np.ndarray) -> np.ndarray:
        return self.compute_diagonal(features)

    def emit_product(self, builder: PlanBuilder, output: SampleRows, vector: SampleRows) -> None:
        builder.emit_load_results(output, abi.RESULT_SCORES)
        nbytes = builder.block.sample_count * output.pitch
        builder.emit("multiply", output.ref, output.ref, vector.ref, nbytes, False)


class SquaredErrorHessian(DiagonalHessian):
    def compute_diagonal(self, features: np.ndarray) -> np.ndarray:
        return np.ones_like(features)


class DistanceHessian(DiagonalHessian):
    def compute_diagonal(self, features: np.ndarray) -> np.ndarray:
        return np.full_like(features, 2)


class BinaryCrossEntropyHessian(DiagonalHessian):
    def compute_diagonal(self, features: np.ndarray) -> np.ndarray:
        probabilities = (1 + np.tanh(features / 2)) / 2  # the logistic function, without overflow
        return probabilities * (1 - probabilities)


class CrossEntropyHessian(LossHessian):
    """H = diag(p) − p·pᵀ, where p is the softmax. Column k of S is √pₖ·(eₖ − p)."""

    @property
    def frame_count(self) -> int:
        """The number of independent softmaxes. The features are [class, frame]."""
        return 1

    def _compute_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Return [sample, class, frame]."""
        return _softmax(features.reshape(len(features), -1, self.frame_count))

    def compute_diagonal(self, features: np.ndarray) -> np.ndarray:
        probabilities = self._compute_probabilities(features)
        return (probabilities * (1 - probabilities)).reshape(features.shape)

    def mix_root_columns(self, features: np.ndarray, mixing: np.ndarray) -> np.ndarray:
        probabilities = self._compute_probabilities(features)[:, None]
        scaled = np.sqrt(probabilities) * mixing.reshape(*mixing.shape[:2], -1, self.frame_count)
        scaled -= scaled.sum(axis=2, keepdims=True) * probabilities
        return scaled.reshape(len(features), -1, self.feature_count)

    def compute_pullback(self, sample_features: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return _compute_covariance(weight, _softmax(sample_features[None])[0])

    def compute_product_operands(self, features: np.ndarray) -> np.ndarray:
        return self._compute_probabilities(features)

    def emit_product(self, builder: PlanBuilder, output: SampleRows, vector: SampleRows) -> None:
        builder.emit(
            "softmax_hvp",
            output.ref,
            vector.ref,
            output.pitch,
            SAMPLE_RECORDS,
            builder.block.sample_count,
            self.feature_count // self.frame_count,
            self.frame_count,
        )


class CtcHessian(CrossEntropyHessian):
    """Cross-entropy in each frame, as if the alignment were known: an upper bound of the true H."""

    @property
    def frame_count(self) -> int:
        return self.net.output_width


class MapHessian(LossHessian):
    """For the maximum a posteriori loss of an rbf layer: H = Cov(g) + 2·p₀·I.

    g is the gradient of a class's squared distance, and zero for the reject class (`rubbish` in a
    spec). The covariance is under the posterior p, in which the reject class has probability p₀.
    """

    def __init__(self, net: Net) -> None:
        super().__init__(net)
        # The closed-form root has a column for each class; past this, a square root is smaller.
        self._uses_cholesky = net.class_count > self.feature_count
        if not self._uses_cholesky:
            self.root_column_count += net.class_count + 1
        self.product_operand_count = self.root_column_count * self.feature_count

    def _compute_root(self, features: np.ndarray) -> np.ndarray:
        """Return S as [sample, column, feature]."""
        if not self._uses_cholesky:
            return self._compute_closed_form_root(features)
        roots = (self._compute_closed_form_root(row[None])[0] for row in features)
        return np.array([compute_cholesky_root(root.T @ root) for root in roots])

    def _compute_closed_form_root(self, features: np.ndarray) -> np.ndarray:
        # [sample, reject class and then class, feature]
        differences = np.pad(features[:, None] - self.net.nodes[-1].codes, ((0, 0), (1, 0), (0, 0)))
        distances = np.square(differences).sum(axis=2)
        distances[:, 0] = self.net.spec.rubbish
        posterior = _softmax(-distances)[:, :, None]
        deviations = 2 * (differences - (posterior * differences).sum(axis=1, keepdims=True))
        identity_root = np.sqrt(2 * posterior[:, :1]) * np.eye(self.feature_count)
        return np.concatenate([np.sqrt(posterior) * deviations, identity_root], axis=1)

    def compute_diagonal(self, features: np.ndarray) -> np.ndarray:
        return np.square(self._compute_root(features)).sum(axis=1)

    def mix_root_columns(self, features: np.ndarray, mixing: np.ndarray) -> np.ndarray:
        return mixing @ self._compute_root(features)

    def compute_product_operands(self, features: np.ndarray) -> np.ndarray:
        return self._compute_root(features)

    def emit_product(self, builder: PlanBuilder, output: SampleRows, vector: SampleRows) -> None:
        builder.emit(
            "apply_loss_hessian",
            output.ref,
            vector.ref,
            output.pitch,
            SAMPLE_RECORDS,
            builder.block.sample_count,
            self.feature_count,
            self.root_column_count,
        )


LOSS_HESSIANS: dict[str, type[LossHessian]] = {
    "cross-entropy": CrossEntropyHessian,
    "squared-error": SquaredErrorHessian,
    "binary-cross-entropy": BinaryCrossEntropyHessian,
    "distance": DistanceHessian,
    "map": MapHessian,
    "ctc": CtcHessian,
}


def compute_cholesky_root(matrix: np.ndarray) -> np.ndarray:
    """Return a square root [column, row] of a positive semidefinite `matrix`.

    A matrix that is not finite gives NaN.
    """
    trace = np.trace(matrix)
    if not np.isfinite(trace):
        return np.full_like(matrix, np.nan)
    jitter = CHOLESKY_JITTER * trace + np.finfo(matrix.dtype).tiny
    return np.linalg.cholesky(matrix + jitter * np.eye(len(matrix))).T


def _compute_covariance(rows: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the covariance matrix of `rows` [outcome, variable] under `probabilities`."""
    deviations = rows - probabilities @ rows
    deviations *= np.sqrt(probabilities)[:, None]
    return deviations.T @ deviations


def _softmax(logits: np.ndarray) -> np.ndarray:
    """Normalize along axis 1."""
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)
