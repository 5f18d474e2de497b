"""What neither a state dict nor an ONNX graph records: pixel scaling, preprocessing and classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mnistlm.datasets import BUNDLED, Data, DataOptions, load_dataset
from mnistlm.datasets.discovery import is_bundled
from mnistlm.engine import Tensors
from mnistlm.errors import InputError
from mnistlm.imaging import MNIST_CONFIG, PreprocessConfig
from mnistlm.imaging.config import Size
from mnistlm.imaging.config_selection import MNIST_SIDES, InputConstraints
from mnistlm.interop import import_diagnostics as notes
from mnistlm.models import Model
from mnistlm.models.serialization import validate_tensors
from mnistlm.spec import Net, apply_settings
from mnistlm.training.replay import DIGITS
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_list

NORMALIZATION_LAYER = "normalise"  # applies transforms.Normalize where the channels differ


class ImportResult(NamedTuple):
    """An imported model, its dataset if that is known, and all that was assumed about it."""

    model: Model
    data: Data
    data_options: DataOptions
    diagnostics: list[Diagnostic]


class ImageMetadata(NamedTuple):
    """How an imported network's images are preprocessed, and their classes in output order."""

    preparation: PreprocessConfig
    classes: tuple[str, ...]
    diagnostics: list[Diagnostic]


@dataclass(frozen=True)
class ImportOptions:
    """The user's description of the images that a network was trained on."""

    data: Data = None
    data_options: DataOptions = field(default_factory=DataOptions)
    classes: Sequence[str] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    input_range: Sequence[float] | None = None  # the network's inputs for pixels of 0 and 255
    is_trained_by_mnistlm: bool = False  # if so, `data` is cleaned and inverted as in `train`

    def get_input_scaling(self, channel_count: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the (scale, shift) of pixels in 0..1, each [channel] or [1]; None if not given."""
        has_statistics = self.mean is not None or self.std is not None
        if self.input_range is not None:
            if has_statistics:
                raise InputError("give either --input-range, or --mean and --std")
            bounds = np.ravel(self.input_range).astype(float)
            if len(bounds) != 2 or not np.isfinite(bounds).all() or bounds[0] == bounds[1]:
                raise InputError(
                    f"input_range must be two different finite numbers, got {self.input_range}"
                )
            return np.diff(bounds), bounds[:1]
        if not has_statistics:
            return None
        mean = 0.0 if self.mean is None else self.mean
        std = 1.0 if self.std is None else self.std
        means = _validate_channel_values("mean", mean, channel_count)
        stds = _validate_channel_values("std", std, channel_count)
        if stds.min() <= 0:
            raise InputError(f"std must be positive, got {std}")
        scale, shift = np.broadcast_arrays(1 / stds, -means / stds)
        return scale, shift

    def create_model(
        self, net: Net, tensors: Tensors, image_size: Size, diagnostics: Sequence[Diagnostic]
    ) -> ImportResult:
        """Return the model. It has no distortions, since those it was trained with are unknown."""
        net = apply_settings(net, {"distort.severity": 0})
        tensors = validate_tensors(net.masks, tensors)
        is_for_mnist = self._is_for_mnist(net, image_size)
        if is_for_mnist:
            images = ImageMetadata(MNIST_CONFIG, DIGITS, [notes.MnistAssumed()])
        elif self.data is None:
            images = self._get_default_image_metadata(net, image_size)
        else:
            images = self._read_image_metadata(InputConstraints(image_size, net.channels))
        diagnostics = [*diagnostics, *images.diagnostics]
        net.validate_image_size(images.preparation.size)
        classes = images.classes if self.classes is None else tuple(map(str, self.classes))
        _validate_classes(classes, net.class_count)
        data_options = self.data_options
        if self._renames_all_classes(images.classes, classes):
            new_names = dict(zip(images.classes, classes, strict=True))
            data_options = replace(data_options, relabel=new_names)
            diagnostics.append(notes.ClassesRenamed(new_names))
        model = Model(net, tensors, classes, images.preparation)
        return ImportResult(
            model, BUNDLED if is_for_mnist else self.data, data_options, diagnostics
        )

    def _is_for_mnist(self, net: Net, image_size: Size) -> bool:
        """Whether neither data nor classes are given, and the network has MNIST's shapes."""
        if self.data is not None or self.classes is not None:
            return False
        has_mnist_size = all(side in MNIST_SIDES for side in image_size)
        return has_mnist_size and net.channels == 1 and net.class_count == len(DIGITS)

    def _renames_all_classes(self, data_classes: tuple[str, ...], classes: tuple[str, ...]) -> bool:
        """Whether `classes` are new names that stand for the dataset's classes, in order."""
        if self.data is None or self.data_options.relabel:
            return False
        return len(data_classes) == len(classes) and set(data_classes).isdisjoint(classes)

    def _get_default_image_metadata(self, net: Net, size: Size) -> ImageMetadata:
        config = PreprocessConfig(size, size, size, channels=net.spec.input.channels)
        classes = tuple(map(str, range(net.class_count)))
        diagnostics: list[Diagnostic] = [notes.ClassesNumbered()] if self.classes is None else []
        return ImageMetadata(config, classes, diagnostics)

    def _read_image_metadata(self, constraints: InputConstraints) -> ImageMetadata:
        """Load the data as PyTorch's loaders do: by default, without cleaning or inverting."""
        options = self.data_options
        is_foreign = not self.is_trained_by_mnistlm
        keeps_pixels = is_foreign and options.prepare == "auto" and not is_bundled(self.data)
        if keeps_pixels:
            options = replace(options, prepare="fit")
        dataset = load_dataset(self.data, constraints, options, create_holdout=False)
        config = dataset.preparation
        if keeps_pixels and config.inverted:
            config = replace(
                config, inverted=False, min_peak=0, max_border_mean=None, accepts_blank=True
            )
        classes = dataset.classes
        diagnostics: list[Diagnostic] = []
        is_declared = dataset.declared_classes is not None
        if is_foreign and dataset.declared_classes is not None:
            classes = dataset.declared_classes
        elif is_foreign and dataset.train.sources:
            classes = tuple(sorted(classes))  # as torchvision's ImageFolder does
        if classes != dataset.classes and self.classes is None:
            diagnostics.append(notes.ClassesReordered(classes, is_declared))
        return ImageMetadata(config, classes, diagnostics)


def _validate_channel_values(
    name: str, values: float | Sequence[float], channel_count: int
) -> np.ndarray:
    array = np.ravel(values)
    if len(array) not in (1, channel_count):
        raise InputError(
            f"{name} must have one value, or one for each of {channel_count} channels, got {values}"
        )
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, got {values}")
    return array


def _validate_classes(classes: tuple[str, ...], output_count: int) -> None:
    if len(classes) != output_count:
        raise InputError(
            f"expected {output_count} classes, one for each output, got {len(classes)}: "
            f"{format_list(classes)}"
        )
    if len(set(classes)) != len(classes):
        raise InputError(f"classes must be distinct, got {format_list(classes)}")
