"""The engine session and the samples on which a model's derivatives are evaluated."""

import numpy as np

from mnistlm.engine import CurvatureSession, Samples
from mnistlm.errors import InputError
from mnistlm.models import Model


def select_random_samples(
    images: np.ndarray, count: int, seed: int, labels: np.ndarray | None = None
) -> Samples:
    """Draw at most `count` samples without replacement. `seed` also seeds their augmentation."""
    if count < 1:
        raise InputError(f"the sample count (patterns) must be >= 1, got {count}")
    if seed < 0:
        raise InputError(f"seed must be >= 0, got {seed}")
    rng = np.random.default_rng(seed)
    indices = rng.choice(len(images), min(count, len(images)), replace=False)
    return Samples(images, indices, labels, seed=int(rng.integers(1 << 63)))


def get_curvature_severity(model: Model) -> float:
    """Return the augmentation severity at which training estimated the model's curvature."""
    spec = model.net.spec
    return spec.distort.severity * spec.hessian.severity


def create_curvature_session(model: Model, distort: bool, threads: int) -> CurvatureSession:
    """Load the model's weights into a session. With `distort`, it augments as training did."""
    severity = get_curvature_severity(model) if distort else 0.0
    return CurvatureSession(model.net, model.tensors, model.preparation.size, severity, threads)
