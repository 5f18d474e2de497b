"""Advisory locks between processes, which tolerate file systems that have no locks."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class LockHeldError(Exception):
    """Another process or thread holds the lock."""


@contextmanager
def hold_file_lock(path: Path, *, blocking: bool = True) -> Iterator[bool]:
    """Hold an exclusive lock on the file `path`, whose directory must exist.

    Yields True while the lock is held. On a file system without locks (some NFS, Lustre and FUSE
    mounts) it yields False, and the body runs unprotected. The lock ends with the process.

    Raises:
        LockHeldError: if `blocking` is False and the lock is already held.
        OSError: if the directory is not writable.
    """
    import filelock

    if not _supports_locks(path.parent):
        yield False
        return
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=blocking)
    except filelock.Timeout:
        raise LockHeldError(f"{path} is locked") from None
    try:
        yield True
    finally:
        lock.release()


def _supports_locks(directory: Path) -> bool:
    """Try to lock a new anonymous file in `directory`, which nobody else can be holding.

    filelock cannot answer this: depending on its version and on the errno, it reports a missing
    `flock` as contention, raises, or switches to a marker file that outlives a killed process.
    """
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
