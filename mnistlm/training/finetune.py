"""Fine-tuning a trained model: its spec, and the transfer of its weights to new classes."""

from typing import Any

from mnistlm.datasets import Dataset
from mnistlm.errors import InputError
from mnistlm.models import Model
from mnistlm.models.quantized import QuantizedModel
from mnistlm.spec import Net, Settings, apply_settings
from mnistlm.training.initialization import initialize_tensors
from mnistlm.training.tasks import get_task
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_list

FINETUNE_SETTINGS: dict[str, Any] = {
    "train.epochs": None,
    "train.effort": 4.0,
    "train.validation": 0,
    "train.keep_best": False,
    "train.early_stopping": 0,
    "train.balance": True,
    "distort.clean_epochs": 0,
}
OPTIMIZER_DEFAULTS = {"train.rate": None, "train.min_rate": 0.0, "train.max_step": None}


class OutputsReplaced(Diagnostic, frozen=True):
    def format_message(self) -> str:
        return "The data shares no class with the model, so it gets new outputs."


class ClassesAdded(Diagnostic, frozen=True):
    class_names: tuple[str, ...]

    def format_message(self) -> str:
        names = [repr(name) if name.isspace() else name for name in self.class_names]
        return f"New classes: {format_list(names)}. (--relabel {names[0]}=OLD makes it an old one.)"


class MnistReplayed(Diagnostic, frozen=True):
    def format_message(self) -> str:
        return "Some of MNIST is mixed in, so that the model keeps its digits."


class ClassesWithoutSamples(Diagnostic, frozen=True):
    class_names: tuple[str, ...]

    def format_message(self) -> str:
        return (
            "These classes have no training images here, and will be forgotten: "
            f"{format_list(self.class_names)}. Add some of their images to keep them."
        )


class QuantizationDropped(Diagnostic, frozen=True):
    def format_message(self) -> str:
        return "Training gives a float model. Quantize the result again."


def validate_finetune_settings(settings: Settings) -> None:
    """Raise InputError if `settings` turn on batch normalization, for the net or for a layer."""
    for key, value in settings.items():
        if key.endswith(".batch_norm") and value:
            raise InputError(
                f"{key} cannot be true in fine-tuning: it would replace the trained mean and "
                "scale of every channel"
            )


def build_finetune_network(base_model: Model, settings: Settings) -> Net:
    """Return the model's own net with a short training schedule, and then `settings`.

    A learning rate and a bound suit one optimizer, so another one starts from its own defaults.
    """
    validate_finetune_settings(settings)
    task_settings = get_task(base_model.net).get_finetune_settings()
    base_optimizer = base_model.net.spec.train.optimizer
    if settings.get("train.optimizer", base_optimizer) != base_optimizer:
        task_settings = task_settings | OPTIMIZER_DEFAULTS
    net = base_model.net.without_batch_norm()
    return apply_settings(net, {**FINETUNE_SETTINGS, **task_settings, **settings})


def transfer_weights(base_model: Model, net: Net, dataset: Dataset) -> Model:
    """Return a model of `net` with the base model's weights, and initial ones for new classes."""
    output_node = net.nodes[-1]
    remaps_outputs = dataset.classes != base_model.classes and output_node.is_matrix
    for node in net.nodes:
        if node.is_matrix and not node.has_bias and f"{node.name}.bias" in base_model.tensors:
            raise InputError(
                f"the spec has bias=false in layer {node.name}, but the model has a bias"
            )
    tensors = initialize_tensors(net)
    for name, tensor in tensors.items():
        base_tensor = base_model.tensors.get(name)
        if base_tensor is None:
            raise InputError(
                f"the spec has {name} {tensor.shape}, but the model has no such tensor"
            )
        is_remapped = remaps_outputs and name in output_node.tensor_shapes
        if is_remapped and base_tensor.shape[1:] == tensor.shape[1:]:
            rows, base_rows = _match_outputs(net, dataset.classes, base_model.classes)
            tensor[rows] = base_tensor[base_rows]
        elif base_tensor.shape == tensor.shape:
            tensors[name] = base_tensor * net.masks[name]
        else:
            raise InputError(
                f"the spec has {name} {tensor.shape}, but the model has {base_tensor.shape}"
            )
    return Model(
        net,
        tensors,
        dataset.classes,
        dataset.preparation,
        is_pruned=base_model.is_pruned,
        dataset_fingerprint=dataset.fingerprint,
    )


def _match_outputs(
    net: Net, classes: tuple[str, ...], base_classes: tuple[str, ...]
) -> tuple[list[int], list[int]]:
    """Return the indices of the outputs that both models have: in the new one, and in the base."""
    base_indices = {name: index for index, name in enumerate(base_classes)}
    rows = [index for index, name in enumerate(classes) if name in base_indices]
    base_rows = [base_indices[classes[index]] for index in rows]
    for offset in range(len(get_task(net).extra_output_names)):
        rows.append(len(classes) + offset)
        base_rows.append(len(base_classes) + offset)
    return rows, base_rows


def diagnose_finetuning(
    base_model: Model, net: Net, dataset: Dataset, uses_replay: bool
) -> list[Diagnostic]:
    """Report which classes are new, which replay keeps, and what the model will lose."""
    diagnostics: list[Diagnostic] = []
    base_classes = set(base_model.classes)
    if base_classes.isdisjoint(dataset.classes):
        diagnostics.append(OutputsReplaced())
    else:
        new_classes = tuple(name for name in dataset.classes if name not in base_classes)
        if new_classes:
            diagnostics.append(ClassesAdded(new_classes))
        if uses_replay:
            diagnostics.append(MnistReplayed())
        trained_classes = get_task(net).find_trained_classes(dataset, uses_replay)
        untrained_classes = tuple(name for name in dataset.classes if name not in trained_classes)
        if untrained_classes:
            diagnostics.append(ClassesWithoutSamples(untrained_classes))
    if isinstance(base_model, QuantizedModel):
        diagnostics.append(QuantizationDropped())
    return diagnostics
