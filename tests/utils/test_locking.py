"""File locks, including on file systems that have none."""

import errno
import os

import pytest

from mnistlm.utils.locking import LockHeldError, hold_file_lock


def test_lock_excludes_second_holder_until_released(tmp_path):
    path = tmp_path / ".lock"
    with hold_file_lock(path) as is_locked:
        assert is_locked
        with pytest.raises(LockHeldError), hold_file_lock(path, blocking=False):
            pass
    with hold_file_lock(path, blocking=False) as is_locked:
        assert is_locked


@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK", "EOPNOTSUPP", "EINVAL"])
@pytest.mark.parametrize("blocking", [False, True])
def test_body_runs_unlocked_on_file_system_without_locks(tmp_path, monkeypatch, code, blocking):
    def fail_to_lock(*arguments):
        raise OSError(getattr(errno, code), code)

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_to_lock)
    with hold_file_lock(tmp_path / ".lock", blocking=blocking) as is_locked:
        assert not is_locked
    assert os.listdir(tmp_path) == []


def test_missing_directory_raises_os_error(tmp_path):
    pytest.importorskip("fcntl")
    with pytest.raises(FileNotFoundError), hold_file_lock(tmp_path / "missing" / ".lock"):
        pass
