"""The model files of earlier epochs, which a run keeps in a subdirectory."""

import os
import re
from pathlib import Path

from mnistlm.models import save_model
from mnistlm.training.checkpoint import Checkpoint
from mnistlm.utils.atomic_write import write_atomically

SNAPSHOT_DIRECTORY = "snapshots"
SNAPSHOT_NAME_PATTERN = re.compile(r"epoch-([0-9]+)\.safetensors")


class SnapshotStore:
    """The snapshots of one run. Files with other names belong to the user, and are not touched."""

    def __init__(self, run_path: Path) -> None:
        self.path = run_path / SNAPSHOT_DIRECTORY

    def list_snapshots(self) -> dict[Path, int]:
        """Return the epoch of each snapshot, by its path."""
        matches = {
            path: SNAPSHOT_NAME_PATTERN.fullmatch(path.name) for path in self._glob("epoch-*")
        }
        return {path: int(match[1]) for path, match in matches.items() if match}

    def list_partial_files(self) -> list[Path]:
        """Return the temporary files of writes that a kill interrupted."""
        return self._glob(".epoch-*.partial")

    def update(self, checkpoint: Checkpoint, interval: int, is_final: bool = False) -> None:
        """Keep the model at epoch 0, at each multiple of `interval`, and at the end; 0 adds none.

        A rollback may have undone epochs that have snapshots. Those are deleted or rewritten, so
        that every snapshot lies on the trajectory to the current weights. `is_final` says that the
        run has ended, even if its schedule has more epochs.
        """
        epoch = len(checkpoint.history)
        snapshots = self.list_snapshots()
        for path, snapshot_epoch in snapshots.items():
            if snapshot_epoch > epoch:
                path.unlink()
        if checkpoint.is_mid_epoch:
            return
        paths = [path for path, snapshot_epoch in snapshots.items() if snapshot_epoch == epoch]
        is_last_epoch = epoch > 0 and epoch == checkpoint.history[-1].epochs
        is_due = interval > 0 and (epoch % interval == 0 or is_last_epoch or is_final)
        if is_due and not paths:
            self.path.mkdir(exist_ok=True)
            paths = [self.path / f"epoch-{epoch:03}.safetensors"]
        for path in paths:
            save_model(checkpoint.get_latest_model(), path)

    def replace_with(self, source: "SnapshotStore") -> None:
        """Replace all snapshots by copies, so that the operation can be repeated after a kill."""
        self.remove_all()
        for path in source.list_snapshots():
            self.path.mkdir(exist_ok=True)
            write_atomically(self.path / path.name, path.read_bytes())

    def remove_all(self) -> None:
        """Delete the snapshots, and their directory if that leaves it empty."""
        paths = [*self.list_snapshots(), *self.list_partial_files()]
        for path in paths:
            path.unlink()
        if paths and not self.path.is_symlink() and not os.listdir(self.path):
            self.path.rmdir()

    def _glob(self, pattern: str) -> list[Path]:
        return list(self.path.glob(pattern))


def find_snapshot_run(model_path: Path) -> Path | None:
    """Return the directory of the run of which `model_path` is a snapshot, if it is one."""
    directory = model_path.absolute().parent
    if directory.name == SNAPSHOT_DIRECTORY and SNAPSHOT_NAME_PATTERN.fullmatch(model_path.name):
        return directory.parent
    return None
