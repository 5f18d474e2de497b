import os
import stat
import threading

import pytest

import mnistlm
from mnistlm.utils.atomic_write import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and file modes")


def test_save_follows_symlink_and_preserves_file_mode(trained_run_directory, tmp_path):
    target = tmp_path / "private.safetensors"
    link = tmp_path / "latest.safetensors"
    target.touch(0o600)
    link.symlink_to(target.name)
    mnistlm.load(trained_run_directory).save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert target.read_bytes() == (trained_run_directory / "model.safetensors").read_bytes()


def test_concurrent_writers_leave_one_complete_file(tmp_path, monkeypatch):
    contents = [b"a" * 9000, b"b" * 5000]
    barrier = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(os, "fsync", lambda _: barrier.wait())
    thread = threading.Thread(target=write_atomically, args=(tmp_path / "file", contents[0]))
    thread.start()
    write_atomically(tmp_path / "file", contents[1])
    thread.join()
    assert os.listdir(tmp_path) == ["file"]
    assert (tmp_path / "file").read_bytes() in contents
