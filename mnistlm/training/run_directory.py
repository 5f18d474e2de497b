"""A run's directory: its model, checkpoint, metrics log, metadata and snapshots."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from mnistlm.errors import InputError
from mnistlm.models import MODEL_FILE, AnyModel, save_model
from mnistlm.training.callbacks import Epoch
from mnistlm.training.checkpoint import Checkpoint, read_data_source
from mnistlm.training.run_metadata import RunMetadata
from mnistlm.training.snapshots import SnapshotStore, find_snapshot_run
from mnistlm.utils.atomic_write import (
    MODEL_FORMAT,
    OutputFormat,
    check_replaceable,
    write_atomically,
)
from mnistlm.utils.diagnostics import Diagnostic, log_diagnostics
from mnistlm.utils.locking import LockHeldError, hold_file_lock

CHECKPOINT_FILE = "checkpoint.safetensors"
METRICS_FILE = "metrics.jsonl"
METADATA_FILE = "run.json"
LOCK_FILE = ".lock"
REPLACEMENT_DIRECTORY = "replacement"
METADATA_FORMAT = OutputFormat("the metadata of a mnistlm run", rb'^\{\s*"origin":')
RUN_FILE_FORMATS = {
    MODEL_FILE: MODEL_FORMAT,
    CHECKPOINT_FILE: MODEL_FORMAT,
    METRICS_FILE: OutputFormat("a mnistlm metrics log", rb'^\{"epoch":\d+,"epochs":'),
    METADATA_FILE: METADATA_FORMAT,
}
logger = logging.getLogger(__name__)


class LockingUnsupported(Diagnostic, frozen=True):
    path: Path

    def format_message(self) -> str:
        return (
            f"The file system of {self.path} has no locks, so a second run in this directory "
            "would not be refused."
        )


class RunDirectory:
    """Reads and writes the files of one run. Every write is atomic, and other files are spared."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / MODEL_FILE
        self.checkpoint_path = path / CHECKPOINT_FILE
        self.metrics_path = path / METRICS_FILE
        self.metadata_path = path / METADATA_FILE
        self.snapshots = SnapshotStore(path)

    @property
    def replacement(self) -> "RunDirectory":
        """Where a run that overwrites this one works until it has finished."""
        return RunDirectory(self.path / REPLACEMENT_DIRECTORY)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory and exclude other writers. A new one left empty is removed."""
        is_new = not self.path.exists()
        lock_path = self.path / LOCK_FILE
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                is_locked = stack.enter_context(hold_file_lock(lock_path, blocking=False))
            except LockHeldError:
                raise InputError(
                    f"another run is writing to {self.path}; choose another --out"
                ) from None
            except OSError as error:
                raise InputError(
                    f"cannot use the directory {self.path}: {error.strerror}"
                ) from None
            try:
                if is_locked:
                    self._remove_partial_files()
                else:
                    log_diagnostics(logger, [LockingUnsupported(self.path)])
                yield
            finally:
                if is_new and set(os.listdir(self.path)) <= {LOCK_FILE}:
                    if os.name == "nt":  # Windows cannot delete an open file
                        stack.close()
                    lock_path.unlink(missing_ok=True)
                    self.path.rmdir()

    def has_results(self) -> bool:
        """Return whether there is anything to lose. Metadata alone is of a run that never began."""
        paths = (self.model_path, self.checkpoint_path, self.metrics_path)
        return any(path.exists() for path in paths) or bool(self.snapshots.list_snapshots())

    def can_resume(self) -> bool:
        """Return whether a run here has saved its state, or at least its request."""
        return self.metadata_path.exists() or self.replacement.metadata_path.exists()

    def check_writable(self, overwrite: bool, inputs: Iterable[object], advice: str = "") -> None:
        """Raise InputError unless the run's files may be replaced.

        Even with `overwrite`, other programs' files and the models in `inputs` are protected.
        `advice` is one more alternative for the message.
        """
        if not overwrite and self.has_results():
            raise InputError(
                f"{self.path} already holds a run. Choose another --out, {advice}or replace it "
                "with --overwrite."
            )
        input_paths = [Path(item) for item in inputs if isinstance(item, str | os.PathLike)]
        input_models = [path / MODEL_FILE if path.is_dir() else path for path in input_paths]
        for name, output_format in RUN_FILE_FORMATS.items():
            if (self.path / name).exists():
                check_replaceable(self.path / name, output_format, input_models)
        for path in self.snapshots.list_snapshots():
            check_replaceable(path, MODEL_FORMAT, input_models)

    def read_metadata(self) -> RunMetadata | None:
        """Return the content of run.json, or None if there is no such file."""
        if not self.metadata_path.is_file():
            return None
        try:
            return msgspec.convert(json.loads(self.metadata_path.read_bytes()), RunMetadata)
        except (ValueError, msgspec.ValidationError) as error:
            raise InputError(
                f"{self.metadata_path} is damaged, or was not written by mnistlm: {error}"
            ) from None

    def write_metadata(self, metadata: RunMetadata) -> None:
        values = msgspec.to_builtins(metadata, enc_hook=lambda numpy_scalar: numpy_scalar.item())
        # A path may hold bytes that are not UTF-8, which `json` can encode and msgspec cannot.
        write_atomically(self.metadata_path, json.dumps(values, indent=1).encode() + b"\n")

    def read_history(self) -> list[Epoch]:
        """Return the epochs of the metrics log; none if there is no log."""
        if not self.metrics_path.exists():
            return []
        try:
            return msgspec.json.Decoder(Epoch).decode_lines(self.metrics_path.read_bytes())
        except msgspec.DecodeError as error:
            raise InputError(f"{self.metrics_path} is damaged: {error}") from None

    def write_history(self, history: list[Epoch]) -> None:
        write_atomically(self.metrics_path, msgspec.json.Encoder().encode_lines(history))

    def save_checkpoint(self, checkpoint: Checkpoint, snapshot_interval: int = 0) -> None:
        """Write the checkpoint, and then the files that resuming can regenerate from it."""
        write_atomically(self.checkpoint_path, checkpoint.to_bytes())
        save_model(checkpoint.get_kept_model(), self.model_path)
        self.write_history(checkpoint.history)
        self.snapshots.update(checkpoint, snapshot_interval)

    def save_derived_model(self, model: AnyModel, metadata: RunMetadata | None) -> None:
        """Replace the run by a model without a checkpoint, whose data `metadata` describes."""
        save_model(model, self.model_path)
        for path in (self.checkpoint_path, self.metrics_path, self.metadata_path):
            path.unlink(missing_ok=True)
        self.snapshots.remove_all()
        self.replacement.remove()
        if metadata:
            self.write_metadata(
                RunMetadata(metadata.origin, metadata.description, metadata.fingerprint)
            )

    def commit_replacement(self, checkpoint: Checkpoint, metadata: RunMetadata) -> None:
        """Replace this run by the finished one in `replacement`, whose state is given."""
        self.snapshots.replace_with(self.replacement.snapshots)
        self.save_checkpoint(checkpoint)
        self.write_metadata(metadata)
        self.replacement.remove()

    def remove(self) -> None:
        """Delete the run's own files, and the directory if that leaves it empty."""
        if not self.path.is_dir():
            return
        for name in RUN_FILE_FORMATS:
            (self.path / name).unlink(missing_ok=True)
        self.snapshots.remove_all()
        self._remove_partial_files()
        if not os.listdir(self.path):
            self.path.rmdir()

    def _remove_partial_files(self) -> None:
        """Delete the temporary files of writes that a kill interrupted."""
        paths = [path for name in RUN_FILE_FORMATS for path in self.path.glob(f".{name}.*partial")]
        for path in paths + self.snapshots.list_partial_files():
            path.unlink()


def find_default_directory(name: str, latest: bool) -> Path:
    """Return the first unused of runs/NAME, runs/NAME-2...; with `latest`, the last used one."""
    path = last_used = Path("runs", name)
    number = 1
    while path.exists():
        last_used = path
        number += 1
        path = Path("runs", f"{name}-{number}")
    return last_used if latest else path


@contextmanager
def open_model_output(
    path: Path, overwrite: bool, inputs: Iterable[object] = ()
) -> Iterator[Callable[[AnyModel, RunMetadata | None], None]]:
    """Lock and check a directory for a model without a run. Yields `save_derived_model`."""
    directory = RunDirectory(path)
    with directory.lock():
        directory.check_writable(overwrite, inputs)
        yield directory.save_derived_model


def find_run_metadata(model_path: Path, model: AnyModel) -> RunMetadata | None:
    """Return the metadata beside a model file, or None if there is none for this model."""
    run_path = model_path.parent if model_path.name == MODEL_FILE else find_snapshot_run(model_path)
    if run_path is None:
        return None
    directory = RunDirectory(run_path)
    metadata = None
    if directory.metadata_path.is_file():
        if METADATA_FORMAT.matches_file(directory.metadata_path):
            metadata = directory.read_metadata()
    elif directory.checkpoint_path.is_file():  # format 1 has no run.json
        data_source, fingerprint = read_data_source(directory.checkpoint_path)
        metadata = RunMetadata(data_source, fingerprint=fingerprint)
    if metadata and model.dataset_fingerprint in (None, metadata.fingerprint):
        return metadata
    return None
