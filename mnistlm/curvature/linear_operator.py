"""A model's curvature matrix as a SciPy `LinearOperator`."""

import threading

import numpy as np
from scipy.sparse.linalg import LinearOperator

from mnistlm.curvature.matrices import CurvatureMatrix
from mnistlm.curvature.parameter_vector import ParameterVectorizer
from mnistlm.curvature.session import create_curvature_session
from mnistlm.engine import Samples, Tensors
from mnistlm.errors import InputError
from mnistlm.models import Model


class ParameterOperator(LinearOperator):
    """A symmetric matrix over some of a model's tensors, flattened in their order.

    An entry outside `masks`, an absent or pruned connection, has a row and a column of zeros.
    """

    def __init__(self, masks: Tensors) -> None:
        all_entries = {name: np.ones_like(mask) for name, mask in masks.items()}
        self._vectorizer = ParameterVectorizer(all_entries)
        self._mask = self._vectorizer.flatten(masks)
        super().__init__(np.float32, (self._vectorizer.size, self._vectorizer.size))

    def flatten(self, tensors: Tensors) -> np.ndarray:
        """Return one vector from arrays that are named and shaped like the model's tensors."""
        expected_shapes = self._vectorizer.shapes
        if tensors.keys() != expected_shapes.keys():
            raise InputError(
                f"tensors must have the keys {list(expected_shapes)}, got {list(tensors)}"
            )
        for name, expected_shape in expected_shapes.items():
            shape = np.shape(tensors[name])
            if shape != expected_shape:
                raise InputError(f"tensors['{name}'] must have shape {expected_shape}, got {shape}")
        return self._vectorizer.flatten(tensors)

    def unflatten(self, vector: np.ndarray) -> Tensors:
        """Split a vector into arrays that are named and shaped like the model's tensors."""
        size = self._vectorizer.size
        if np.size(vector) != size:
            raise InputError(f"vector must have {size:,} values, got {np.size(vector):,}")
        return self._vectorizer.unflatten(np.ravel(vector))

    def _adjoint(self) -> "ParameterOperator":
        return self


class CurvatureOperator(ParameterOperator):
    """The mean loss's Gauss-Newton matrix or Hessian, over the tensors in `masks`.

    Products are thread-safe. `cache_bytes` limits the activations that are kept between them.
    """

    def __init__(
        self,
        matrix_type: type[CurvatureMatrix],
        model: Model,
        samples: Samples,
        masks: Tensors,
        threads: int,
        cache_bytes: int,
    ) -> None:
        if not 0 <= cache_bytes < np.inf:
            raise InputError(f"cache_bytes must be finite and >= 0, got {cache_bytes}")
        super().__init__(masks)
        session = create_curvature_session(model, distort=False, threads=threads)
        self._matrix = matrix_type(session, samples, ParameterVectorizer(masks), int(cache_bytes))
        self._lock = threading.Lock()

    def _matvec(self, vector: np.ndarray) -> np.ndarray:
        with self._lock:
            if self._matrix.size == len(self._mask):
                return self._matrix.matvec(np.ravel(vector))
            product = np.zeros(len(self._mask), np.float32)
            product[self._mask] = self._matrix.matvec(np.ravel(vector)[self._mask])
            return product
