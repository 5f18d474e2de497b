"""The complete state of a run, and the checkpoint file that holds it."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from mnistlm.engine import (
    HessianEstimate,
    SessionState,
    Tensors,
    get_center_shapes,
    get_training_masks,
    to_model_tensors,
)
from mnistlm.errors import InputError
from mnistlm.models import Model, container
from mnistlm.models.serialization import (
    ModelHeader,
    deserialize_model,
    serialize_model,
    validate_tensors,
)
from mnistlm.spec import Net
from mnistlm.spec.values import NonNegativeInt
from mnistlm.training.callbacks import Epoch
from mnistlm.training.early_stopping import find_best_epoch
from mnistlm.training.optimizers import OptimizerState, create_optimizer
from mnistlm.training.run_metadata import DataSourceConfig

INITIAL_MODEL_PREFIX = "first/"
BEST_MODEL_PREFIX = "best/"
SESSION_GROUPS = tuple(session_field.name for session_field in fields(SessionState))
# The group of each field of a pending estimate. The field's own name is the group once applied.
PENDING_GROUPS = {
    "curvature": "pending",
    "centres": "pending_centres",
    "factors": "pending_factors",
    "norms": "pending_norms",
}
STORED_POSITION_KEYS = {
    "update_count": "updates",
    "expects_input_dependence": "responsive",
    "rollback_count": "failures",
    "error_count": "errors",
    "backpropagated_count": "backpropagated",
}


class Position(Struct, rename=STORED_POSITION_KEYS):
    """The counters of a run, and what the divergence monitor has established about it."""

    epoch: NonNegativeInt = 0  # finished epochs
    step: NonNegativeInt = 0  # finished steps of the current epoch
    update_count: NonNegativeInt = 0  # in the whole run; with `train.skip`, fewer than the steps
    rate_scale: Annotated[float, Meta(gt=0, le=1)] = 1.0  # lowered by each rollback
    untrained_loss: float = 1.0
    expects_input_dependence: bool = False  # so a constant output is a sign of divergence
    recovery_step: NonNegativeInt = 0  # global step at which a loss spike is known to be over
    # Of the current epoch:
    rollback_count: NonNegativeInt = 0
    latest_loss: float = 0.0  # mean of the latest chunk of steps
    loss_sum: float = 0.0
    error_count: NonNegativeInt = 0
    backpropagated_count: NonNegativeInt = 0
    seconds: float = 0.0

    def get_next_epoch_start(self) -> "Position":
        """Return the position before the first step of the next epoch."""
        return Position(
            epoch=self.epoch + 1,
            update_count=self.update_count,
            rate_scale=self.rate_scale,
            untrained_loss=self.untrained_loss,
            expects_input_dependence=self.expects_input_dependence,
            recovery_step=self.recovery_step,
        )


@dataclass
class TrainerState:
    """Everything that determines the remaining steps of a run."""

    position: Position
    session: SessionState
    optimizer: OptimizerState = field(default_factory=dict)
    pending_estimate: HessianEstimate | None = None  # computed, but not yet applied

    def to_tensor_groups(self) -> dict[str, Tensors]:
        """Return the non-empty groups of tensors, under their names in a checkpoint."""
        groups = {name: getattr(self.session, name) for name in SESSION_GROUPS} | self.optimizer
        if self.pending_estimate:
            for field_name, group_name in PENDING_GROUPS.items():
                groups[group_name] = getattr(self.pending_estimate, field_name)
        return {name: group for name, group in groups.items() if group}

    @classmethod
    def from_tensor_groups(cls, position: Position, groups: dict[str, Tensors]) -> "TrainerState":
        """The inverse of `to_tensor_groups`."""
        remaining = dict(groups)
        session = SessionState(**{name: remaining.pop(name, {}) for name in SESSION_GROUPS})
        pending = {name: remaining.pop(group, {}) for name, group in PENDING_GROUPS.items()}
        pending_estimate = HessianEstimate(**pending) if any(pending.values()) else None
        return cls(position, session, remaining, pending_estimate)


class _CheckpointHeader(Struct):
    model: ModelHeader
    origin: DataSourceConfig
    positions: Annotated[list[Position], Meta(min_length=1, max_length=2)]  # one for each state
    group_names: list[list[str]] = msgspec.field(name="arrays")  # likewise
    history: list[Epoch] = msgspec.field(default_factory=list)
    inferred_settings: dict[str, Any] = msgspec.field(default_factory=dict)


@dataclass
class Checkpoint:
    """A run's initial model, its history and its state."""

    model: Model  # with the weights that the run began from
    data_source: DataSourceConfig = field(default_factory=DataSourceConfig)
    inferred_settings: dict[str, Any] = field(default_factory=dict)  # see `ResolvedConfig`
    epoch_start: TrainerState | None = None  # the target of a rollback; None before the first step
    interrupted: TrainerState | None = None  # if the run was stopped within an epoch
    history: list[Epoch] = field(default_factory=list)
    best_tensors: Tensors | None = None  # with `train.keep_best`, the best epoch's model tensors

    @property
    def is_mid_epoch(self) -> bool:
        return self.interrupted is not None

    @property
    def previous_loss(self) -> float:
        """The mean training loss of the last finished epoch; 0 if there is none."""
        return self.history[-1].loss if self.history else 0.0

    def get_latest_model(self) -> Model:
        """Return the model with the latest weights that are usable for inference.

        Batch normalization is not folded within an epoch, so such a net is that of its start.
        """
        net = self.model.net
        state = self.epoch_start
        if self.interrupted and not net.batch_norm_layers:
            state = self.interrupted
        if state is None:
            return self.model
        tensors = to_model_tensors(net, state.session.weights, state.session.centres)
        return replace(self.model, tensors=tensors)

    def get_kept_model(self) -> Model:
        """Return the run's result so far: the best model with `train.keep_best`, or the latest."""
        if self.best_tensors is None:
            return self.get_latest_model()
        return replace(self.model, tensors=self.best_tensors)

    def restart(self, state: TrainerState) -> None:
        """Forget all epochs, and continue from `state`, which is the start of the first."""
        self.epoch_start = state
        self.interrupted = None
        self.history.clear()
        self.best_tensors = None

    def add_epoch(self, epoch: Epoch, state: TrainerState) -> None:
        """Record a finished epoch. `state` is the start of the next."""
        self.epoch_start = state
        self.interrupted = None
        self.history.append(epoch)
        if self.model.net.spec.train.keep_best and find_best_epoch(self.history) is epoch:
            self.best_tensors = self.get_latest_model().tensors

    def to_bytes(self) -> bytes:
        """Return the content of the checkpoint file."""
        model_header, model_tensors = serialize_model(self.model)
        tensors = container.add_prefix(INITIAL_MODEL_PREFIX, model_tensors)
        tensors |= container.add_prefix(BEST_MODEL_PREFIX, self.best_tensors or {})
        states = [state for state in (self.epoch_start, self.interrupted) if state]
        for index, state in enumerate(states):
            for name, group in state.to_tensor_groups().items():
                tensors |= container.add_prefix(f"{index}/{name}/", group)
        header = _CheckpointHeader(
            model=model_header,
            origin=self.data_source,
            positions=[state.position for state in states],
            group_names=[list(state.to_tensor_groups()) for state in states],
            history=self.history,
            inferred_settings=self.inferred_settings,
        )
        return container.encode_file(header, tensors)


def load_checkpoint(path: Path) -> Checkpoint:
    """Read and validate a checkpoint file. Raises InputError if it is invalid."""
    header, tensors = container.read_file(path, _CheckpointHeader, "checkpoint")
    try:
        model_tensors = container.select_by_prefix(INITIAL_MODEL_PREFIX, tensors)
        model = deserialize_model(header.model, model_tensors)
        states = _deserialize_states(header, tensors, model.net)
        best_tensors = None
        if model.net.spec.train.keep_best and header.history:
            stored_tensors = container.select_by_prefix(BEST_MODEL_PREFIX, tensors)
            best_tensors = validate_tensors(model.net.masks, stored_tensors)
    except InputError as error:
        raise InputError(f"{path} is not a valid checkpoint: {error}") from None
    return Checkpoint(
        model,
        header.origin,
        header.inferred_settings,
        epoch_start=states[0],
        interrupted=states[1] if len(states) > 1 else None,
        history=header.history,
        best_tensors=best_tensors,
    )


def read_data_source(path: Path) -> tuple[DataSourceConfig, str | None]:
    """Return a checkpoint's data source and its dataset's fingerprint, from the header alone."""
    header = container.read_header(path, _CheckpointHeader, "checkpoint")
    return header.origin, header.model.trained_on


def _deserialize_states(
    header: _CheckpointHeader, tensors: Tensors, net: Net
) -> list[TrainerState]:
    if len(header.group_names) != len(header.positions):
        raise InputError(
            f"'arrays' has {len(header.group_names)} entries, but 'positions' has "
            f"{len(header.positions)}"
        )
    masks_by_group = _get_group_masks(net)
    states = []
    for index, position in enumerate(header.positions):
        groups = {}
        for name in {"weights", *header.group_names[index]}:
            if name not in masks_by_group:
                raise InputError(f"'arrays' names the unknown tensor group {name!r}")
            group = container.select_by_prefix(f"{index}/{name}/", tensors)
            groups[name] = validate_tensors(masks_by_group[name], group)
        states.append(TrainerState.from_tensor_groups(position, groups))
    return states


def _get_group_masks(net: Net) -> dict[str, Tensors]:
    """Return, for each group that a state may have, the masks that its tensors must match."""
    parameter_masks = get_training_masks(net)
    center_masks = {name: np.ones(shape, bool) for name, shape in get_center_shapes(net).items()}
    masks = {
        **dict.fromkeys(SESSION_GROUPS, parameter_masks),
        "centres": center_masks,
        **create_optimizer(net.spec).get_state_masks(net),
    }
    return masks | {group: masks[name] for name, group in PENDING_GROUPS.items() if name in masks}
