"""Where compiled kernels are cached, and which cache files are trusted. Compilation is faked."""

import errno
import os
import stat
import tempfile

import platformdirs
import pytest

from mnistlm.engine.kernel_catalog import CompilationUnit
from mnistlm.engine.runtime import kernel_cache
from mnistlm.engine.runtime.kernel_cache import ObjectFile, fetch_object_files, get_cache_path

fcntl = pytest.importorskip("fcntl", reason="owners and modes are checked only on POSIX")


@pytest.fixture
def fetch_build_number(tmp_path, monkeypatch):
    """Confine the cache to `tmp_path`, and return a function that fetches the core unit.

    That function returns which compilation produced the code: 1 for the first, and so on.
    """
    compilations = []

    def compile_unit(unit):
        compilations.append(unit)
        return [ObjectFile(bytes([len(compilations)]), {})]

    monkeypatch.setattr(kernel_cache, "compile_unit", compile_unit)
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MNISTLM_CACHE", str(tmp_path / "configured"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return lambda: fetch_object_files(CompilationUnit.CORE)[0].code[0]


@pytest.mark.parametrize("umask", [0o000, 0o002, 0o077])
def test_second_fetch_reads_cache_under_any_umask(fetch_build_number, umask, caplog):
    previous_umask = os.umask(umask)
    try:
        assert fetch_build_number() == 1
        assert fetch_build_number() == 1
    finally:
        os.umask(previous_umask)
    assert not caplog.records


def test_corrupt_file_is_recompiled(fetch_build_number):
    fetch_build_number()
    get_cache_path().write_bytes(get_cache_path().read_bytes()[:-1])
    assert fetch_build_number() == 2
    assert fetch_build_number() == 2


@pytest.mark.parametrize("mode", [0o664, 0o646])
def test_file_writable_by_others_is_replaced(fetch_build_number, mode):
    fetch_build_number()
    get_cache_path().chmod(mode)
    assert fetch_build_number() == 2
    assert fetch_build_number() == 2


@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777])
def test_directory_writable_by_others_is_skipped(fetch_build_number, mode, caplog):
    fetch_build_number()
    directory = get_cache_path().parent
    directory.chmod(mode)
    assert fetch_build_number() == 2
    assert fetch_build_number() == 2  # from the user's cache directory
    (warning,) = caplog.messages
    assert f"{directory} (other users can write to it, mode {mode:o})" in warning
    assert stat.S_IMODE(directory.stat().st_mode) == mode


def test_directory_of_another_user_is_skipped(fetch_build_number, monkeypatch, caplog):
    fetch_build_number()
    if os.geteuid() == 0:
        os.chown(get_cache_path().parent, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert fetch_build_number() == 2
    assert "owned by another user" in caplog.text


def test_group_writable_default_directory_is_made_private(fetch_build_number, monkeypatch, caplog):
    monkeypatch.delenv("MNISTLM_CACHE")
    fetch_build_number()
    directory = get_cache_path().parent
    directory.chmod(0o775)
    assert fetch_build_number() == 1
    assert stat.S_IMODE(directory.stat().st_mode) == 0o755
    assert not caplog.records


def test_user_without_home_gets_temporary_cache(fetch_build_number, tmp_path, monkeypatch, caplog):
    def find_no_user(user_id):
        raise KeyError(user_id)

    monkeypatch.delenv("MNISTLM_CACHE")
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", find_no_user)
    assert fetch_build_number() == 1
    assert fetch_build_number() == 1
    assert os.listdir(tmp_path) == [f"mnistlm-{os.geteuid()}"]
    assert not caplog.records


def test_file_system_without_locks_still_caches(fetch_build_number, monkeypatch, caplog):
    def fail_to_lock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    assert fetch_build_number() == 1
    assert fetch_build_number() == 1
    assert not caplog.records


def test_unwritable_cache_compiles_once_per_fetch(fetch_build_number, monkeypatch, caplog):
    def fail_to_write(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(kernel_cache, "write_atomically", fail_to_write)
    assert fetch_build_number() == 1
    assert fetch_build_number() == 2
    assert f"{platformdirs.user_cache_path('mnistlm')} (No space left on device)" in caplog.text
