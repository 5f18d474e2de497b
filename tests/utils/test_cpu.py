import os

import pytest

from mnistlm import InputError
from mnistlm.utils import cpu

CGROUP_V1_FILES = {"cpu/a/cpu.cfs_quota_us": "300000", "cpu/a/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        ("0::/a/b", {"a/b/cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", {"cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000"}, 4),
        ("0::/a/b", {"other/cpu.max": "100000 100000"}, 64),
        ("3:memory:/m\n2:cpu,cpuacct:/a/b", CGROUP_V1_FILES, 3),
        ("2:cpu,cpuacct:/a", CGROUP_V1_FILES | {"cpu/a/cpu.cfs_quota_us": "-1"}, 64),
    ],
    ids=str,
)
def test_thread_count_is_capped_by_lowest_ancestor_cgroup_quota(
    tmp_path, monkeypatch, membership, files, expected_count
):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpu, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cpu, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cpu.resolve_thread_count(None) == expected_count


def test_thread_count_below_one_is_rejected():
    with pytest.raises(InputError, match="threads must be >= 1, got 0"):
        cpu.resolve_thread_count(0)
