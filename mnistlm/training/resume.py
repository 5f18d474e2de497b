"""The checks that keep `--resume` from continuing another run, or from replacing a model."""

from mnistlm.errors import InputError
from mnistlm.models import Model, load_model
from mnistlm.spec import Net, apply_settings
from mnistlm.spec.loader import flatten_settings, spec_to_dict
from mnistlm.training.checkpoint import Checkpoint
from mnistlm.training.config import SpecResolver, WindowWidened
from mnistlm.training.run_directory import RunDirectory
from mnistlm.utils.atomic_write import MODEL_FORMAT, check_replaceable
from mnistlm.utils.formatting import format_list

MAX_LISTED_DIFFERENCES = 5


def require_own_model_file(directory: RunDirectory, checkpoint: Checkpoint) -> None:
    """Raise InputError if the model file, which resuming rewrites, is not of this checkpoint."""
    if not directory.model_path.exists():
        return
    check_replaceable(directory.model_path, MODEL_FORMAT, [])
    try:
        model = load_model(directory.model_path)
    except InputError:
        return  # a damaged model file is regenerated
    expected = checkpoint.model
    is_own_model = (
        type(model) is Model
        and model.is_pruned == expected.is_pruned
        and model.dataset_fingerprint in (expected.dataset_fingerprint, None)  # None in format 1
        and model.net.spec == expected.net.spec
    )
    if not is_own_model:
        raise InputError(
            f"cannot resume: {directory.model_path} is not the model of the checkpoint beside it, "
            "and would be replaced. Move it elsewhere first."
        )


def require_same_spec(checkpoint: Checkpoint, resolver: SpecResolver) -> None:
    """Raise InputError, naming the differences, if the request would change the run's spec."""
    model = checkpoint.model
    ignored_keys = set()
    if resolver.spec:
        config = resolver.adapt(model.preparation, model.classes)
        inferred = dict(checkpoint.inferred_settings)
        if model.net.strings.unlabelled:  # older checkpoints have no inferred settings
            inferred["strings.unlabelled"] = model.net.strings.unlabelled
        settings = {key: value for key, value in inferred.items() if key not in config.user_keys}
        requested = apply_settings(config.net, settings)
        for change in config.changes:
            if isinstance(change, WindowWidened):  # older runs kept the preset's windows
                ignored_keys |= {f"layers.{change.layer}.{key}" for key in ("kernel", "stride")}
    else:
        requested = apply_settings(model.net, resolver.settings)
    differences = _list_differences(model.net, requested, ignored_keys)
    if differences:
        raise InputError(
            f"cannot resume with another spec: {format_list(differences, MAX_LISTED_DIFFERENCES)}"
        )


def _list_differences(saved: Net, requested: Net, ignored_keys: set[str]) -> list[str]:
    old = flatten_settings(spec_to_dict(saved.spec))
    new = flatten_settings(spec_to_dict(requested.spec))
    if saved.input_size == requested.input_size:  # one number stands for a square
        ignored_keys = ignored_keys | {"input.size"}
    differences = [
        f"{key} was {old.get(key, 'unset')!r} and is now {new.get(key, 'unset')!r}"
        for key in old | new
        if old.get(key) != new.get(key) and key not in ignored_keys
    ]
    if not differences and list(saved.nodes_by_name) != list(requested.nodes_by_name):
        differences.append("the layers are in another order")
    for old_node, new_node in zip(saved.nodes, requested.nodes, strict=False):
        if not old_node.wiring or not new_node.wiring:
            continue
        if old_node.wiring.links.tobytes() != new_node.wiring.links.tobytes():
            differences.append(f"layer {old_node.name} has another wiring")
    return differences
