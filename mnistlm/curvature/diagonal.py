"""The diagonal of a curvature matrix, with standard errors and statistics for each layer."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mnistlm.curvature.parameter_vector import ParameterVectorizer
from mnistlm.engine import CurvatureSession, Samples, Tensors
from mnistlm.spec import Net

GROUP_COUNT = 16  # groups of samples, whose variance gives the standard errors
HISTOGRAM_EXPONENTS = np.arange(-10, 4.5, 0.5)  # the bin edges, as powers of ten
HISTOGRAM_EDGES = 10.0**HISTOGRAM_EXPONENTS


@dataclass(frozen=True)
class DiagonalEstimate:
    """A diagonal's mean over the samples. Standard errors are NaN if there is one sample."""

    values: np.ndarray  # float32 [parameter]
    standard_errors: np.ndarray  # float32 [parameter]
    layer_standard_errors: dict[str, float]  # of each layer's mean value


@dataclass(frozen=True)
class LayerCurvature:
    """Statistics of one layer's part of the diagonal. The fields are keys of `hessian --json`."""

    name: str
    parameters: int
    mean: float
    mean_standard_error: float | None
    min: float
    median: float
    max: float
    relative_standard_error: float | None  # the median over the layer's weights
    step_min: float
    step_median: float
    step_max: float
    lecun_mean: float  # the mean of LeCun's approximation, whichever diagonal the others are of
    histogram: list[int]  # counts between `HISTOGRAM_EDGES`; the end bins include outliers


def get_layer_slices(net: Net, vectorizer: ParameterVectorizer) -> dict[str, slice]:
    """Return each layer's range in the parameter vector, for the layers that have entries in it."""
    layer_slices = {}
    for node in net.nodes:
        tensor_slices = [vectorizer.slices[name] for name in node.tensor_shapes]
        if tensor_slices and tensor_slices[-1].stop > tensor_slices[0].start:
            layer_slices[node.name] = slice(tensor_slices[0].start, tensor_slices[-1].stop)
    return layer_slices


def estimate_diagonal(
    compute_diagonal: Callable[[Samples], Tensors],
    samples: Samples,
    vectorizer: ParameterVectorizer,
    layer_slices: dict[str, slice],
) -> DiagonalEstimate:
    """Average `compute_diagonal` over groups of samples, with batch-means standard errors."""
    boundaries = _get_group_boundaries(len(samples))
    # The parameters' values come first, and then the layers' means.
    sums = np.zeros(vectorizer.size + len(layer_slices))
    square_sums = np.zeros_like(sums)
    for start, stop in pairwise(boundaries):
        diagonal = vectorizer.flatten(compute_diagonal(samples[start:stop]))
        layer_means = [diagonal[entries].mean(dtype=float) for entries in layer_slices.values()]
        values = np.append(diagonal, layer_means)
        sums += (stop - start) * values
        square_sums += (stop - start) * values**2
    means = sums / len(samples)
    group_count = len(boundaries) - 1
    degrees_of_freedom = group_count - 1 if group_count > 1 else np.nan
    variances = (square_sums / len(samples) - means**2).clip(0) / degrees_of_freedom
    standard_errors, layer_errors = np.split(
        np.sqrt(variances).astype(np.float32), [vectorizer.size]
    )
    return DiagonalEstimate(
        values=means[: vectorizer.size].astype(np.float32),
        standard_errors=standard_errors,
        layer_standard_errors=dict(zip(layer_slices, layer_errors.tolist(), strict=True)),
    )


def _get_group_boundaries(sample_count: int) -> list[int]:
    """Split the samples into at most `GROUP_COUNT` groups, of whole batches if there are enough."""
    batch_size = CurvatureSession.batch_size
    alignment = batch_size if sample_count >= GROUP_COUNT * batch_size else 1
    starts = np.arange(GROUP_COUNT) * sample_count // GROUP_COUNT
    aligned_starts = (starts + alignment // 2) // alignment * alignment
    return np.unique([*aligned_starts, sample_count]).tolist()


def summarize_layers(
    estimate: DiagonalEstimate,
    lecun_diagonal: np.ndarray,
    step_sizes: np.ndarray,
    layer_slices: dict[str, slice],
) -> list[LayerCurvature]:
    """Return each layer's statistics. `lecun_diagonal` and `step_sizes` are [parameter]."""
    layers = []
    for name, entries in layer_slices.items():
        values = estimate.values[entries]
        mean_error = estimate.layer_standard_errors[name]
        has_errors = not np.isnan(mean_error)
        is_positive = values > 0
        relative_error = None
        if has_errors and is_positive.any():
            errors = estimate.standard_errors[entries]
            relative_error = float(np.median(errors[is_positive] / values[is_positive]))
        layers.append(
            LayerCurvature(
                name=name,
                parameters=len(values),
                mean=float(values.mean(dtype=float)),
                mean_standard_error=mean_error if has_errors else None,
                min=float(values.min()),
                median=float(np.median(values)),
                max=float(values.max()),
                relative_standard_error=relative_error,
                step_min=float(step_sizes[entries].min()),
                step_median=float(np.median(step_sizes[entries])),
                step_max=float(step_sizes[entries].max()),
                lecun_mean=float(lecun_diagonal[entries].mean(dtype=float)),
                histogram=_compute_histogram(values),
            )
        )
    return layers


def _compute_histogram(values: np.ndarray) -> list[int]:
    exponents = np.log10(values.clip(np.finfo(np.float32).tiny))
    clipped = exponents.clip(HISTOGRAM_EXPONENTS[0], HISTOGRAM_EXPONENTS[-1])
    return np.histogram(clipped, HISTOGRAM_EXPONENTS)[0].tolist()
