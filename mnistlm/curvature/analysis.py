"""The `hessian` analysis of a trained model: a diagonal, its statistics, and a spectrum."""

import io
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from mnistlm.curvature.diagonal import (
    HISTOGRAM_EDGES,
    LayerCurvature,
    estimate_diagonal,
    get_layer_slices,
    summarize_layers,
)
from mnistlm.curvature.matrices import CurvatureMatrix, GGNMatrix, HessianMatrix, look_up_method
from mnistlm.curvature.parameter_vector import ParameterVectorizer, select_layer_masks
from mnistlm.curvature.session import create_curvature_session, get_curvature_severity
from mnistlm.curvature.spectrum import (
    Spectrum,
    SpectrumConfig,
    compute_spectrum,
    validate_spectrum_config,
)
from mnistlm.engine import Samples, Tensors
from mnistlm.errors import InputError
from mnistlm.models import Model
from mnistlm.training.optimizers import create_optimizer
from mnistlm.utils.atomic_write import CURVATURE_FORMAT, check_writable, write_atomically
from mnistlm.utils.progress import ProgressLogger


@dataclass(frozen=True)
class CurvatureMethod:
    """What a value of `method` computes."""

    is_diagonal_exact: bool  # the Gauss-Newton diagonal, as opposed to LeCun's approximation
    matrix_type: type[CurvatureMatrix]  # whose spectrum is computed
    default_density: bool = False
    default_eigenvalue_count: int = 0

    def apply_defaults(self, config: SpectrumConfig) -> SpectrumConfig:
        """Fill in what `config` leaves unset. A density comes with at least one eigenvalue."""
        density = self.default_density if config.density is None else config.density
        default_count = 1 if density else self.default_eigenvalue_count
        return replace(config, density=density, eigenvalues=config.eigenvalues or default_count)


METHODS = {
    "lecun": CurvatureMethod(is_diagonal_exact=False, matrix_type=GGNMatrix),
    "gauss-newton": CurvatureMethod(is_diagonal_exact=True, matrix_type=GGNMatrix),
    "hessian": CurvatureMethod(
        is_diagonal_exact=True,
        matrix_type=HessianMatrix,
        default_density=True,
        default_eigenvalue_count=1,
    ),
}


@dataclass(frozen=True, repr=False)
class CurvatureAnalysis:
    """The result of `Recogniser.hessian`.

    With the method "lecun", `diagonal` is an approximation, whose bias `standard_errors` does not
    include. With "hessian", it is the Gauss-Newton diagonal, and only `spectrum` is the Hessian's.
    """

    method: str
    patterns: int  # the sample count
    distorted: bool  # whether the samples were augmented
    layers: list[LayerCurvature]
    diagonal: Tensors
    standard_errors: Tensors  # due to the choice of samples
    saliencies: Tensors  # h·w²/2, for a weight w with the diagonal entry h
    spectrum: Spectrum | None = None
    histogram_edges: list[float] = field(default_factory=HISTOGRAM_EDGES.tolist)

    @property
    def is_diagonal_exact(self) -> bool:
        return METHODS[self.method].is_diagonal_exact

    def __repr__(self) -> str:
        diagonal = "exact" if self.is_diagonal_exact else "approximate"
        return (
            f"CurvatureAnalysis({self.method}, {diagonal} diagonal, {self.patterns:,} samples, "
            f"{len(self.layers)} layers)"
        )

    def to_json(self) -> dict[str, Any]:
        """Return the value of `hessian --json`, which omits the arrays with an entry per weight."""
        keys = ("method", "patterns", "distorted", "layers", "histogram_edges")
        values = {key: getattr(self, key) for key in keys}
        if self.spectrum:
            for spectrum_field in fields(self.spectrum):
                values[spectrum_field.name] = getattr(self.spectrum, spectrum_field.name)
            del values["eigenvectors"]
        return values

    def save(self, path: str | Path) -> None:
        """Write an .npz with the diagonal by tensor name, and the other tensors with a suffix."""
        check_writable(Path(path), CURVATURE_FORMAT)
        arrays: dict[str, Any] = {}
        tensors_by_suffix = {"": self.diagonal, ".standard_error": self.standard_errors}
        if self.spectrum:
            arrays["eigenvalues"] = self.spectrum.eigenvalues + self.spectrum.smallest_eigenvalues
            tensors_by_suffix[".eigenvectors"] = self.spectrum.eigenvectors
            if self.spectrum.density:
                arrays["density_values"] = self.spectrum.density.values
                arrays["density_shares"] = self.spectrum.density.shares
        tensors_by_suffix[".saliency"] = self.saliencies
        for suffix, tensors in tensors_by_suffix.items():
            arrays |= {name + suffix: tensor for name, tensor in tensors.items()}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        write_atomically(Path(path), buffer.getvalue())


def analyze_curvature(
    model: Model,
    samples: Samples,
    method: str,
    distort: bool,
    threads: int,
    spectrum_config: SpectrumConfig,
) -> CurvatureAnalysis:
    """Compute the diagonal that `method` names, and the spectrum if one is requested.

    Args:
        method: A key of `METHODS`.
        distort: Augment the samples as training did for its own curvature estimates.
    """
    options = look_up_method(method, METHODS)
    if options.matrix_type.requires_labels and samples.labels is None:
        raise InputError(f"method='{method}' depends on the labels; pass them with the images")
    spectrum_config = options.apply_defaults(spectrum_config)
    session = create_curvature_session(model, distort, threads)
    matrix = options.matrix_type(
        session, samples, ParameterVectorizer(select_layer_masks(model, spectrum_config.layer))
    )
    validate_spectrum_config(spectrum_config, matrix)

    # Step sizes need LeCun's diagonal, and a spectrum's trace needs the exact one.
    needs_both_diagonals = options.is_diagonal_exact or spectrum_config.eigenvalues > 0
    total = len(samples) * (2 if needs_both_diagonals else 1)
    session.on_progress = ProgressLogger("Computing the diagonal, samples", total).advance
    vectorizer = ParameterVectorizer(model.trainable_masks)
    layer_slices = get_layer_slices(model.net, vectorizer)
    if options.is_diagonal_exact:
        estimate = estimate_diagonal(
            session.compute_ggn_diagonal, samples, vectorizer, layer_slices
        )
        diagonal = vectorizer.unflatten(estimate.values)
        lecun_diagonal = session.estimate_hessian_diagonal(samples)
        ggn_diagonal = diagonal
    else:
        estimate = estimate_diagonal(
            session.estimate_hessian_diagonal, samples, vectorizer, layer_slices
        )
        diagonal = vectorizer.unflatten(estimate.values)
        lecun_diagonal = diagonal
        ggn_diagonal = session.compute_ggn_diagonal(samples) if needs_both_diagonals else {}
    session.on_progress = lambda sample_count: None

    spectrum = None
    if spectrum_config.eigenvalues:
        spectrum = compute_spectrum(matrix, spectrum_config, ggn_diagonal)
    step_sizes = vectorizer.flatten(_compute_peak_step_sizes(model, lecun_diagonal))
    return CurvatureAnalysis(
        method=method,
        patterns=len(samples),
        distorted=distort and get_curvature_severity(model) > 0,
        layers=summarize_layers(
            estimate, vectorizer.flatten(lecun_diagonal), step_sizes, layer_slices
        ),
        diagonal=diagonal,
        standard_errors=vectorizer.unflatten(estimate.standard_errors),
        saliencies={name: diagonal[name] * model.tensors[name] ** 2 / 2 for name in diagonal},
        spectrum=spectrum,
    )


def _compute_peak_step_sizes(model: Model, lecun_diagonal: Tensors) -> Tensors:
    """Return each weight's step size under the model's optimizer, at `train.rate`."""
    spec = model.net.spec
    optimizer = create_optimizer(spec)
    step_sizes = optimizer.compute_step_sizes(model.trainable_masks, lecun_diagonal)
    return {name: step_size * (spec.train.rate or 0) for name, step_size in step_sizes.items()}
