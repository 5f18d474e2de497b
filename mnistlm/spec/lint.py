"""Finds the keys that are set, but have no effect in the context of the rest of the spec."""

from collections.abc import Iterator

from mnistlm.spec.loader import flatten_settings, spec_to_dict
from mnistlm.spec.network import Net
from mnistlm.spec.schema import Hessian, Spec, Strings
from mnistlm.utils.diagnostics import Diagnostic


class IneffectiveSettings(Diagnostic, frozen=True):
    """Keys that differ from their defaults to no effect. A sweep or --set can cause this."""

    keys: tuple[str, ...]  # dotted
    reason: str  # a clause, such as "train.schedule is 'linear'"

    @property
    def deduplication_key(self) -> "IneffectiveSettings":
        return self

    def format_message(self) -> str:
        verb = "does" if len(self.keys) == 1 else "do"
        return f"{', '.join(self.keys)} {verb} nothing, since {self.reason}."


def find_ineffective_settings(net: Net) -> list[IneffectiveSettings]:
    """Return one diagnostic for each reason that makes some non-default keys ineffective."""
    settings = flatten_settings(spec_to_dict(net.spec))
    defaults = flatten_settings(spec_to_dict(Spec(layers=())))
    diagnostics = []
    for unused_keys, reason in _iterate_unused_keys(net):
        changed_keys = tuple(key for key in unused_keys if settings.get(key) != defaults.get(key))
        if changed_keys:
            diagnostics.append(IneffectiveSettings(changed_keys, reason))
    return diagnostics


def _iterate_unused_keys(net: Net) -> Iterator[tuple[list[str], str]]:
    """Yield (dotted keys that training would not read, the reason)."""
    spec = net.spec
    train = spec.train

    schedule_reason = f"train.schedule is '{train.schedule}'"
    if train.schedule != "steps":
        yield ["train.steps"], schedule_reason
    if train.schedule != "exponential":
        yield ["train.decay", "train.decay_patterns"], schedule_reason
    if train.schedule == "constant":
        yield ["train.min_rate"], schedule_reason

    loss_reason = f"the loss is '{spec.loss}'"
    if spec.loss != "squared-error":
        yield ["targets"], loss_reason
    if spec.loss != "map":
        yield ["rubbish"], loss_reason
    if not net.is_ctc:
        yield [f"strings.{key}" for key in Strings.__struct_fields__], loss_reason

    if not net.batch_norm_layers:
        yield ["train.batch_norm"], "the net has no hidden convolution"
    if not spec.distort.elastic_alpha:
        yield ["distort.elastic_sigma", "distort.elastic_kernel"], "distort.elastic_alpha is 0"
    yield _list_unused_hessian_keys(spec), f"train.optimizer is '{train.optimizer}'"
    if train.optimizer == "kronecker-lm" and not spec.hessian.factors:
        yield ["hessian.factor_damping"], "hessian.factors is false"

    for node in net.nodes:
        if not any(node.padding):
            keys = [f"layers.{node.name}.{key}" for key in ("padding_value", "count_include_pad")]
            yield keys, f"layer {node.name} has no padding"

    references = {
        getattr(layer, key, None) for layer in spec.layers for key in ("connect", "codes")
    }
    for table_name in spec.tables:
        if table_name not in references:
            yield [f"tables.{table_name}"], "no layer names it"


def _list_unused_hessian_keys(spec: Spec) -> list[str]:
    """List the `[hessian]` keys that the optimizer ignores."""
    factor_keys = ["hessian.factors", "hessian.factor_damping"]
    if spec.train.optimizer == "diagonal-lm":
        return factor_keys
    if spec.train.optimizer == "kronecker-lm":
        return [] if spec.hessian.damping == "auto" else ["hessian.damping"]
    if not spec.uses_centering:
        return [f"hessian.{key}" for key in Hessian.__struct_fields__]
    # Centering measures its means on the schedule and the samples of the curvature estimates.
    return factor_keys if spec.hessian.damping == "auto" else ["hessian.damping", *factor_keys]
