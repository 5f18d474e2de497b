"""The one place where a spec is adapted to a dataset, with a record of each change.

A preset follows its dataset's classes, channels and image size. A spec file means what it says.
"""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from mnistlm.datasets import Dataset
from mnistlm.errors import InputError
from mnistlm.imaging import PreprocessConfig
from mnistlm.imaging.config_selection import InputConstraints
from mnistlm.models import Model
from mnistlm.spec import (
    LoadedSpec,
    Net,
    Settings,
    SpecSource,
    apply_settings,
    is_preset,
    load_spec,
    validate_net,
)
from mnistlm.training.pilot import DistortionChoice, select_distortion
from mnistlm.training.tasks import AdaptableInput, get_task
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_shape

DEFAULT_PRESET = "default"
# Black borders and the blur of fractional shifts would set augmented photographs apart from others.
SCENE_SETTINGS = {"distort.border": "reflect", "distort.integer_shift": True}
SCENE_FEATURE_NAMES = {
    "distort.border": "reflected borders",
    "distort.integer_shift": "whole-pixel shifts",
}


class SpecChange(Diagnostic, frozen=True):
    """A routine adaptation. Its message is a noun phrase, to be joined into a list."""


class InputResized(SpecChange, frozen=True):
    size: tuple[int, int]  # (height, width)

    def format_message(self) -> str:
        return f"an input of {format_shape(self.size)}"


class ChannelsChanged(SpecChange, frozen=True):
    channel_count: int

    def format_message(self) -> str:
        return "colour" if self.channel_count > 1 else "grey"


class WindowWidened(SpecChange, frozen=True):
    """A layer's window was changed so that the net reads its whole input."""

    layer: str
    kernel: tuple[int, int]
    stride: tuple[int, int]

    def format_message(self) -> str:
        return (
            f"a {format_shape(self.kernel)} window at stride {format_shape(self.stride)} in "
            f"{self.layer} (to read the whole input)"
        )


class OutputsChanged(SpecChange, frozen=True):
    class_count: int
    has_new_codes: bool  # an rbf layer's codes were replaced by random ones

    def format_message(self) -> str:
        suffix = " with random codes" if self.has_new_codes else ""
        return f"{self.class_count:,} outputs{suffix}"


class BuiltinGlyphsDisabled(SpecChange, frozen=True):
    def format_message(self) -> str:
        return "no built-in digits or punctuation (strings.numbers)"


class RateRescaled(SpecChange, frozen=True):
    key: str
    value: float

    def format_message(self) -> str:
        return f"{self.key} = {self.value:.3g}"


class SceneAugmentation(SpecChange, frozen=True):
    """Augmentation was made to keep the statistics of images without a plain background."""

    keys: tuple[str, ...]  # of SCENE_SETTINGS

    def format_message(self) -> str:
        features = " and ".join(f"{SCENE_FEATURE_NAMES[key]} ({key})" for key in self.keys)
        return f"{features} for images without a plain background"


@dataclass(frozen=True)
class ResolvedConfig:
    """A net that is ready to train on a dataset.

    Attributes:
        changes: How it differs from the spec with the user's settings.
        user_keys: The dotted keys that the user wrote, in settings or in a spec of their own.
        inferred_settings: The keys that were decided from the samples. A checkpoint keeps them,
            so that resuming need not decide them again.
        distortion_choice: The result of the pilot run, if there was one.
    """

    net: Net
    changes: tuple[Diagnostic, ...]
    user_keys: frozenset[str]
    inferred_settings: dict[str, Any] = field(default_factory=dict)
    distortion_choice: DistortionChoice | None = None

    def with_change(self, settings: Settings, *changes: Diagnostic) -> "ResolvedConfig":
        """Return the config with `settings` applied as inferred ones, and `changes` recorded."""
        return replace(
            self,
            net=apply_settings(self.net, settings) if settings else self.net,
            changes=(*self.changes, *changes),
            inferred_settings={**self.inferred_settings, **settings},
        )


@dataclass(frozen=True)
class SpecResolver:
    """What the user asked for, before any data is seen.

    Attributes:
        spec: None for the base model's own spec, or without one, for the default preset.
        settings: Overrides by dotted key.
        base_model: The model to fine-tune, if any.
    """

    spec: SpecSource | None = None
    settings: Settings = field(default_factory=dict)
    base_model: Model | None = None

    @property
    def name(self) -> str:
        """The spec as messages name it."""
        if isinstance(self.spec, dict):
            return "the given spec"
        if self.spec:
            return os.fspath(self.spec)
        return "the model's own" if self.base_model else DEFAULT_PRESET

    def load_network(self) -> Net:
        """Return the net as it is written, with the user's settings."""
        return self._requested.net

    def get_input_constraints(self) -> InputConstraints:
        """Return what the spec requires of a dataset, and what the dataset may decide."""
        return get_task(self.load_network()).get_input_constraints(self._adaptable_input)

    def adapt(self, preparation: PreprocessConfig, classes: tuple[str, ...]) -> ResolvedConfig:
        """Fit the net's input and outputs to a dataset. Raises InputError if they cannot fit."""
        requested = self._requested
        task = get_task(requested.net)
        input_settings = task.infer_input_settings(preparation, classes, self._adaptable_input)
        loaded = self._load(input_settings) if input_settings else requested
        _validate_input(loaded.net, preparation)
        net = self._adapt_outputs(loaded.net, classes)
        validate_net(net)
        user_keys = frozenset(self.settings)
        if self._is_user_spec:
            user_keys |= requested.written_keys
        return ResolvedConfig(net, _list_changes(requested.net, net, loaded), user_keys)

    @property
    def _is_user_spec(self) -> bool:
        return bool(self.spec and not is_preset(self.spec))

    @property
    def _adaptable_input(self) -> AdaptableInput:
        if self._is_user_spec:
            return AdaptableInput()
        uses_preset = bool(self.spec) or not self.base_model
        return AdaptableInput(
            size=uses_preset and "input.size" not in self.settings,
            channels=uses_preset and "input.channels" not in self.settings,
            line_width="input.size" not in self.settings,
            numbers=not self.base_model and "strings.numbers" not in self.settings,
        )

    @cached_property
    def _requested(self) -> LoadedSpec:
        return self._load({})

    def _load(self, input_settings: Settings) -> LoadedSpec:
        settings = {**self.settings, **input_settings}
        base_model = self.base_model
        if base_model is None:
            return load_spec(self.spec or DEFAULT_PRESET, settings)
        from mnistlm.training.finetune import build_finetune_network, validate_finetune_settings

        if not self.spec:
            net = build_finetune_network(base_model, settings)
            rate = net.spec.train.rate or 0.0
            is_rescaled = rate != base_model.net.spec.train.rate and "train.rate" not in settings
            return LoadedSpec(net, frozenset(), {"train.rate": rate} if is_rescaled else {}, ())
        validate_finetune_settings(settings)
        loaded = load_spec(self.spec, settings)
        loaded = replace(loaded, net=loaded.net.without_batch_norm())
        if type(get_task(loaded.net)) is not type(get_task(base_model.net)):
            raise InputError(
                f"cannot fine-tune: the model's loss is '{base_model.net.spec.loss}' and the "
                f"spec's loss is '{loaded.net.spec.loss}'; both or neither must be 'ctc'"
            )
        return loaded

    def _adapt_outputs(self, net: Net, classes: tuple[str, ...]) -> Net:
        if not self._is_user_spec:
            base_classes = self.base_model.classes if self.base_model else None
            extends_base = base_classes is not None and classes[: len(base_classes)] == base_classes
            net = net.with_class_count(len(classes), keep_codes=extends_base)
        if net.class_count != len(classes):
            extra_names = get_task(net).extra_output_names
            extras = "".join(f" and one for the {name}" for name in extra_names)
            raise InputError(
                f"layer {net.nodes[-1].name}: expected {len(classes) + len(extra_names)} outputs, "
                f"one for each class in the data{extras}, got {net.class_count + len(extra_names)}"
            )
        return net


def resolve_config(resolver: SpecResolver, dataset: Dataset, threads: int = 1) -> ResolvedConfig:
    """Return the net for a new run on `dataset`, with every change to the user's spec."""
    config = resolver.adapt(dataset.preparation, dataset.classes)
    if resolver.base_model:
        config = config.with_change(get_task(config.net).infer_finetune_settings(dataset))
    augmented = config
    if resolver.spec or not resolver.base_model:  # a model's own augmentation is already decided
        augmented = _adapt_augmentation(config, dataset.preparation)
    choice = select_distortion(augmented.net, dataset, config.user_keys, threads)
    if choice and not choice.distorts:
        return replace(config.with_change({"distort.severity": 0}), distortion_choice=choice)
    return replace(augmented, distortion_choice=choice)


def _adapt_augmentation(config: ResolvedConfig, preparation: PreprocessConfig) -> ResolvedConfig:
    """Apply those SCENE_SETTINGS that the spec leaves unset, if the background is not plain."""
    spec = config.net.spec
    if preparation.kind != "scenes" or config.net.is_ctc or not spec.distort.severity:
        return config
    keys = []
    # Deslanting brings in black borders at inference too, so training must have them.
    if spec.distort.border is None and not spec.input.deslant:
        keys.append("distort.border")
    # Rounding would remove most of a shift that is less than one pixel.
    if spec.distort.integer_shift is None and spec.distort.shift * spec.distort.severity >= 1:
        keys.append("distort.integer_shift")
    if not keys:
        return config
    settings = {key: SCENE_SETTINGS[key] for key in keys}
    return config.with_change(settings, SceneAugmentation(tuple(keys)))


def _validate_input(net: Net, preparation: PreprocessConfig) -> None:
    net.validate_image_size(preparation.size)
    if net.channels != preparation.channels:
        raise InputError(
            f"input.channels must be {preparation.channels} for this data, got {net.channels}"
        )


def _list_changes(requested: Net, net: Net, loaded: LoadedSpec) -> tuple[SpecChange, ...]:
    """Describe how the adapted `net`, which came from `loaded`, differs from the requested one."""
    changes: list[SpecChange] = []
    if net.input_size != requested.input_size:
        changes.append(InputResized(net.input_size))
    if net.channels != requested.channels:
        changes.append(ChannelsChanged(net.channels))
    for name in loaded.widened_layers:
        node = net.nodes_by_name[name]
        changes.append(WindowWidened(name, node.kernel, node.stride))
    if net.class_count != requested.class_count:
        has_new_codes = _has_code_table(requested) and not _has_code_table(net)
        changes.append(OutputsChanged(net.class_count, has_new_codes))
    if requested.strings.numbers and not net.strings.numbers:
        changes.append(BuiltinGlyphsDisabled())
    changes += [RateRescaled(key, value) for key, value in loaded.retuned.items()]
    return tuple(changes)


def _has_code_table(net: Net) -> bool:
    return bool(getattr(net.spec.layers[-1], "codes", None))
