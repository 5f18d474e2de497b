"""A Kronecker-factored approximation of the Gauss-Newton matrix, and its damped inverse."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial, reduce
from typing import Protocol

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from mnistlm.curvature.linear_operator import ParameterOperator
from mnistlm.curvature.session import create_curvature_session
from mnistlm.engine import Factor, LayerFactors, Samples, Tensors, list_factors, plan_layer_factors
from mnistlm.errors import InputError, RunError
from mnistlm.models import Model
from mnistlm.models.model import is_weight

MAX_BLOCK_SIZE = 1024  # a longer axis has a block-diagonal factor, and a larger fan-in is split
MAX_BACKWARD_PASSES = 16  # with more classes, random combinations of them give an estimate
SOLVER_TOLERANCE = 1e-7  # of the residual, relative to the right-hand side
MAX_SOLVER_ITERATIONS = 10_000


class _Block(Protocol):
    """The part of the matrix that belongs to one parameter tensor. Vectors have its shape."""

    def multiply(self, vector: np.ndarray) -> np.ndarray: ...

    def solve(self, vector: np.ndarray, damping: float) -> np.ndarray:
        """Return (block + damping · I)⁻¹ · vector."""


class _DiagonalBlock:
    def __init__(self, diagonal: np.ndarray) -> None:
        self._diagonal = diagonal

    def multiply(self, vector: np.ndarray) -> np.ndarray:
        return self._diagonal * vector

    def solve(self, vector: np.ndarray, damping: float) -> np.ndarray:
        return vector / (self._diagonal + np.float64(damping))


class _KroneckerBlock:
    """The Kronecker product of some factors, restricted to the entries in `mask`."""

    def __init__(self, factors: tuple[Factor, ...], values: Tensors, mask: np.ndarray) -> None:
        self._matrices = [values[factor.name] for factor in factors]  # [block, row, column]
        self._shape = tuple(factor.size for factor in factors)
        self._mask = mask

    def multiply(self, vector: np.ndarray) -> np.ndarray:
        return self._crop(_multiply_axes(self._matrices, self._pad(vector)))

    def solve(self, vector: np.ndarray, damping: float) -> np.ndarray:
        if self._mask.all():
            return self._solve_unmasked(vector, damping)
        # The restriction is no Kronecker product, but the whole one is a good preconditioner.
        size = vector.size
        damped = LinearOperator((size, size), lambda x: self.multiply(x).ravel() + damping * x)
        preconditioner = LinearOperator(
            (size, size), partial(self._solve_unmasked, damping=damping)
        )
        solution, status = cg(
            damped,
            vector.ravel().astype(np.float64),
            rtol=SOLVER_TOLERANCE,
            maxiter=MAX_SOLVER_ITERATIONS,
            M=preconditioner,
        )
        if status:
            raise RunError(
                f"conjugate gradients did not converge in {MAX_SOLVER_ITERATIONS:,} iterations "
                f"with damping={damping:g}; use a larger damping and a finite vector"
            )
        return solution.reshape(vector.shape)

    @cached_property
    def _eigenpairs(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The eigenvalues of the product, in the padded shape, and each factor's eigenvectors."""
        pairs = [np.linalg.eigh(matrix) for matrix in self._matrices]
        eigenvalues = [pair.eigenvalues.ravel().clip(0) for pair in pairs]
        return reduce(np.multiply.outer, eigenvalues), [pair.eigenvectors for pair in pairs]

    def _solve_unmasked(self, vector: np.ndarray, damping: float) -> np.ndarray:
        eigenvalues, eigenvectors = self._eigenpairs
        rotated = _multiply_axes([matrix.mT for matrix in eigenvectors], self._pad(vector))
        return self._crop(_multiply_axes(eigenvectors, rotated / (eigenvalues + damping)))

    def _pad(self, vector: np.ndarray) -> np.ndarray:
        """Give `vector` an axis for each factor, with zeros up to whole blocks."""
        widths = [
            (0, -size % matrix.shape[1])
            for size, matrix in zip(self._shape, self._matrices, strict=True)
        ]
        return np.pad(vector.reshape(self._shape), widths)

    def _crop(self, padded: np.ndarray) -> np.ndarray:
        return padded[tuple(map(slice, self._shape))].reshape(self._mask.shape) * self._mask


class _BlockDiagonalOperator(ParameterOperator):
    """Applies a function to each tensor of a vector."""

    def __init__(self, masks: Tensors, functions: Mapping[str, Callable[..., np.ndarray]]) -> None:
        super().__init__(masks)
        self._functions = functions

    def _matvec(self, vector: np.ndarray) -> np.ndarray:
        direction = self._vectorizer.unflatten(np.ravel(vector) * self._mask)
        results = {
            name: self._functions[name](tensor).astype(np.float32)
            for name, tensor in direction.items()
        }
        return self._vectorizer.flatten(results) * self._mask


class KroneckerOperator(_BlockDiagonalOperator):
    """K-FAC (Martens and Grosse, 2015): a block of the Gauss-Newton matrix for each tensor.

    The block of a convolution's or dense layer's weights is the Kronecker product of its factors,
    and that of its biases is the output factor. Other tensors have their diagonal. The samples
    are read once, so a product takes no pass through the network.
    """

    def __init__(self, model: Model, samples: Samples, masks: Tensors, threads: int) -> None:
        """`masks` selects whole layers."""
        nodes = [node for node in model.net.nodes if masks.keys() & node.tensor_shapes]
        self._layers = {
            node.name: plan_layer_factors(node, MAX_BLOCK_SIZE, MAX_BLOCK_SIZE)
            for node in nodes
            if node.is_matrix
        }
        session = create_curvature_session(model, distort=False, threads=threads)
        self._values: Tensors = {}
        if self._layers:
            moments = session.compute_kronecker_factors(samples, self._layers, MAX_BACKWARD_PASSES)
            self._values = _normalize_factors(self._layers, moments)
        diagonal: Tensors = {}
        if any(not node.is_matrix or node.has_untied_bias for node in nodes):
            diagonal = session.compute_ggn_diagonal(samples, MAX_BACKWARD_PASSES)
        self._masks = masks
        self._blocks: dict[str, _Block] = {}
        for node in nodes:
            layer = self._layers.get(node.name)
            for name in node.tensor_shapes:
                if layer is None or (node.has_untied_bias and not is_weight(name)):
                    self._blocks[name] = _DiagonalBlock(diagonal[name])
                    continue
                factors = layer.factors if is_weight(name) else (layer.output,)
                self._blocks[name] = _KroneckerBlock(factors, self._values, self._masks[name])
        products = {name: block.multiply for name, block in self._blocks.items()}
        super().__init__(self._masks, products)

    @property
    def factors(self) -> dict[str, np.ndarray | sparse.csr_array]:
        """Each factor by its name, such as "C1.output", in the order of the Kronecker product.

        A factor is a float64 matrix. A block-diagonal one is a SciPy sparse array.
        """
        matrices = {}
        for name, size, block_size in list_factors(self._layers.values()):
            blocks = self._values[name]
            if size == block_size:
                matrices[name] = blocks[0].copy()
            else:
                matrices[name] = sparse.csr_array(sparse.block_diag(blocks))[:size, :size]
        return matrices

    def inverse(self, damping: float) -> ParameterOperator:
        """Return (matrix + `damping` · I)⁻¹ over the connections that exist, as an operator."""
        if not 0 < damping < np.inf:
            raise InputError(f"damping must be positive and finite, got {damping}")
        solvers = {
            name: partial(block.solve, damping=damping) for name, block in self._blocks.items()
        }
        return _BlockDiagonalOperator(self._masks, solvers)


def _normalize_factors(layers: dict[str, LayerFactors], moments: Tensors) -> Tensors:
    """Return float64 factors in which only a layer's last input factor has the inputs' scale."""
    factors = {name: blocks.astype(np.float64) for name, blocks in moments.items()}
    for layer in layers.values():
        for factor in layer.inputs[:-1]:
            factors[factor.name] = factor.normalize(factors[factor.name])
    return factors


def _multiply_axes(matrices: list[np.ndarray], tensor: np.ndarray) -> np.ndarray:
    """Multiply each axis of `tensor` by its block-diagonal matrix [block, row, column]."""
    for blocks in matrices:  # each product moves its axis from the first position to the last
        product = blocks @ tensor.reshape(*blocks.shape[:2], -1)
        tensor = np.moveaxis(product.reshape(tensor.shape), 0, -1)
    return tensor
