"""Curvature matrices of the mean loss, which are accessed through matrix-vector products."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, TypeVar

import numpy as np

from mnistlm.curvature.parameter_vector import ParameterVectorizer
from mnistlm.engine import DEFAULT_CACHE_BYTES, CurvatureProduct, CurvatureSession, Samples
from mnistlm.errors import InputError, format_suggestion

T = TypeVar("T")


class CurvatureMatrix(ABC):
    """A symmetric matrix over the parameters that `vectorizer` selects, averaged over `samples`."""

    name: ClassVar[str]  # the value of `method` that selects it
    display_name: ClassVar[str]
    requires_labels: ClassVar[bool]
    is_positive_semidefinite: ClassVar[bool]

    def __init__(
        self,
        session: CurvatureSession,
        samples: Samples,
        vectorizer: ParameterVectorizer,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        """`cache_bytes` limits the activations that are kept between products."""
        self.session = session
        self.samples = samples
        self.vectorizer = vectorizer
        self.cache_bytes = cache_bytes

    @property
    def size(self) -> int:
        """The number of rows, and of columns."""
        return self.vectorizer.size

    def matvec(self, vector: np.ndarray) -> np.ndarray:
        """Multiply the matrix by `vector` [size], in one pass over the samples."""
        return self._product.multiply(vector)

    @cached_property
    def _product(self) -> CurvatureProduct:
        return self._create_product()

    @abstractmethod
    def _create_product(self) -> CurvatureProduct:
        """Compile the engine's product with this matrix."""


class GGNMatrix(CurvatureMatrix):
    """The generalized Gauss-Newton matrix, G = (1/N) Σₙ Jₙᵀ Hₙ Jₙ.

    Jₙ is the Jacobian of sample n's outputs with respect to the parameters, and Hₙ is the Hessian
    of its loss with respect to those outputs.
    """

    name = "gauss-newton"
    display_name = "Gauss-Newton"
    requires_labels = False
    is_positive_semidefinite = True

    def _create_product(self) -> CurvatureProduct:
        return self.session.create_ggn_product(
            self.samples, self.vectorizer.masks, self.cache_bytes
        )


class HessianMatrix(CurvatureMatrix):
    """The Hessian with respect to the parameters θ, H = (1/N) Σₙ ∇²loss(f(xₙ, θ), yₙ)."""

    name = "hessian"
    display_name = "Hessian"
    requires_labels = True
    is_positive_semidefinite = False

    def _create_product(self) -> CurvatureProduct:
        return self.session.create_hessian_product(
            self.samples, self.vectorizer.masks, self.cache_bytes
        )


MATRIX_TYPES: dict[str, type[CurvatureMatrix]] = {
    GGNMatrix.name: GGNMatrix,
    HessianMatrix.name: HessianMatrix,
}


def look_up_method(method: str, table: Mapping[str, T]) -> T:
    """Return `table[method]`, or raise an InputError that suggests a valid method."""
    if method not in table:
        raise InputError(f"there is no method '{method}'. {format_suggestion(method, table)}")
    return table[method]


def get_matrix_type(method: str) -> type[CurvatureMatrix]:
    """Return the class for the method "gauss-newton" or "hessian"."""
    return look_up_method(method, MATRIX_TYPES)
