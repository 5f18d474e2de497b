"""The result of `inspect`: a dataset, with the decisions that training would make for it."""

from dataclasses import dataclass, fields

import msgspec

from mnistlm.datasets import Dataset
from mnistlm.errors import InputError
from mnistlm.training.config import SpecChange, SpecResolver, resolve_config
from mnistlm.utils.diagnostics import Diagnostic, format_diagnostics


class SpecRejected(Diagnostic, frozen=True):
    """The spec cannot be trained on the dataset, which can be inspected all the same."""

    error_message: str

    def format_message(self) -> str:
        return f"'train' would refuse this spec for this data: {self.error_message}"


@dataclass(repr=False, kw_only=True)
class InspectedDataset(Dataset):
    """A dataset whose description's notes include training's decisions.

    Attributes:
        distort: Whether training would augment the samples, or None if it would refuse the spec.
    """

    distort: bool | None


def inspect_dataset(resolver: SpecResolver, dataset: Dataset, threads: int) -> InspectedDataset:
    """Resolve the spec for `dataset` as a new run would, and return the decisions with it."""
    decisions: list[Diagnostic]
    try:
        config = resolve_config(resolver, dataset, threads)
    except InputError as error:
        distort = None
        decisions = [SpecRejected(str(error))]
    else:
        distort = config.net.spec.distort.severity > 0
        decisions = [change for change in config.changes if not isinstance(change, SpecChange)]
        if config.distortion_choice:
            decisions.append(config.distortion_choice)
    values = {field.name: getattr(dataset, field.name) for field in fields(dataset)}
    notes = [*dataset.description.notes, *format_diagnostics(decisions)]
    values["description"] = msgspec.structs.replace(dataset.description, notes=notes)
    return InspectedDataset(**values, distort=distort)
