"""Chooses the directory of the kernel cache, and checks that no other user can write to it.

The cache holds machine code, so whoever can change it can run code as the current user.
"""

import errno
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

DIRECTORY_MODE = 0o755
FILE_MODE = 0o644
GROUP_OR_OTHER_WRITE = stat.S_IWGRP | stat.S_IWOTH
ROOT_USER_ID = 0


def iterate_cache_directories() -> Iterator[Path]:
    """Yield the candidates in order of preference: configured, per-user, and temporary."""
    configured = os.environ.get("MNISTLM_CACHE") or os.environ.get("NUMBA_CACHE_DIR")
    if configured:
        yield Path(configured)
    user_directory = _find_user_cache_directory()
    if user_directory:
        yield user_directory
    # On Windows the temporary directory is already per user.
    name = "mnistlm" if sys.platform == "win32" else f"mnistlm-{os.geteuid()}"
    yield Path(tempfile.gettempdir(), name)


def prepare_cache_directory(directory: Path) -> None:
    """Create `directory` if it is missing. Raise OSError if it is unusable or not trusted."""
    directory.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
    status = directory.stat()
    # Under a umask of 002, earlier releases made their default directory group-writable.
    if _is_own_and_shared(status) and directory == _find_user_cache_directory():
        directory.chmod(stat.S_IMODE(status.st_mode) & ~GROUP_OR_OTHER_WRITE)
        status = directory.stat()
    reason = find_distrust_reason(status)
    if reason:
        raise PermissionError(errno.EACCES, reason, str(directory))


def find_distrust_reason(status: os.stat_result) -> str | None:
    """Return why another user could change a file or directory, or None if only root could.

    Windows has access control lists instead of these fields, and they are not checked.
    """
    if sys.platform == "win32":
        return None
    if status.st_uid not in (os.geteuid(), ROOT_USER_ID):
        return f"it is owned by another user, uid {status.st_uid}"
    if status.st_mode & GROUP_OR_OTHER_WRITE:
        return f"other users can write to it, mode {stat.S_IMODE(status.st_mode):o}"
    return None


def _is_own_and_shared(status: os.stat_result) -> bool:
    """Return whether the current user owns a file that other users can write to."""
    if sys.platform == "win32":
        return False
    return status.st_uid == os.geteuid() and bool(status.st_mode & GROUP_OR_OTHER_WRITE)


def _find_user_cache_directory() -> Path | None:
    """Return the platform's cache directory for mnistlm, or None if the user has no home."""
    try:
        directory = platformdirs.user_cache_path("mnistlm")
    except RuntimeError:
        return None
    # Older versions of platformdirs do not raise, but leave the "~" unexpanded.
    return directory if directory.is_absolute() else None
