"""Gradients of the loss with respect to a model's weights."""

import threading

import numpy as np

from mnistlm.curvature.session import create_curvature_session
from mnistlm.engine import CurvatureSession, Samples, Tensors
from mnistlm.errors import InputError
from mnistlm.models import Model
from mnistlm.spec import Net
from mnistlm.utils.progress import track_progress

MAX_GRADIENT_BYTES = 4 << 30


class _SessionCache(threading.local):
    """Each thread's last session. Compiling one takes longer than a batch's gradient."""

    _session: CurvatureSession | None = None
    _net: Net | None = None
    _image_size: tuple[int, int] | None = None

    def get_session(self, model: Model, threads: int) -> CurvatureSession:
        """Load the model's weights into a session: the last one, if the network is the same."""
        if self._session and self._net is model.net and self._image_size == model.preparation.size:
            self._session.load_weights(model.tensors, {}, 0.0)
            self._session.threads = threads
        else:
            self._session = create_curvature_session(model, distort=False, threads=threads)
            self._net = model.net
            self._image_size = model.preparation.size
        return self._session


get_cached_session = _SessionCache().get_session


def compute_mean_gradient(model: Model, samples: Samples, threads: int) -> Tensors:
    """Return the gradient of the mean loss by tensor name. Pruned weights get zero."""
    gradients = get_cached_session(model, threads).compute_gradient(samples)
    _zero_pruned_entries(gradients, model)
    return gradients


def compute_per_sample_gradients(model: Model, samples: Samples) -> Tensors:
    """Return each sample's gradient, as [sample, *tensor shape] by tensor name."""
    sample_count = len(samples)
    max_count = MAX_GRADIENT_BYTES // sum(tensor.nbytes for tensor in model.tensors.values())
    if sample_count > max_count:
        raise InputError(
            f"per-sample gradients of {sample_count:,} samples exceed the limit of "
            f"{MAX_GRADIENT_BYTES >> 30} GB; pass at most {max_count:,} samples at a time"
        )
    session = get_cached_session(model, threads=1)
    gradients = {
        name: np.empty((sample_count, *tensor.shape), np.float32)
        for name, tensor in model.tensors.items()
    }
    for index in track_progress(range(sample_count), "Computing gradients, samples", sample_count):
        for name, gradient in session.compute_gradient(samples[index : index + 1]).items():
            gradients[name][index] = gradient
    _zero_pruned_entries(gradients, model)
    return gradients


def _zero_pruned_entries(gradients: Tensors, model: Model) -> None:
    if model.is_pruned:
        for name, mask in model.trainable_masks.items():
            gradients[name] *= mask
