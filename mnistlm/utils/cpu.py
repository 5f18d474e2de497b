"""CPU core and worker thread counts."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from mnistlm.errors import InputError

MAX_THREADS = 256
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# Read in order, these files give a quota and a period, in microseconds.
CGROUP_V1_QUOTA_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
CGROUP_V2_QUOTA_FILES = ("cpu.max",)


def count_usable_cores() -> int:
    """Return the size of the process's affinity mask, capped by any cgroup CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    else:
        core_count = os.cpu_count() or 1
    return min([core_count, *_read_cgroup_quotas()])


def _read_cgroup_quotas() -> Iterator[int]:
    """Yield the CPU quota, in cores rounded up, of the process's cgroup and of each ancestor."""
    if not os.access(CGROUP_MEMBERSHIP_FILE, os.R_OK):
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        group = Path(group_name.lstrip("/"))
        if not controllers:
            yield from _read_quotas(CGROUP_ROOT, group, CGROUP_V2_QUOTA_FILES)
        elif "cpu" in controllers.split(","):
            yield from _read_quotas(CGROUP_ROOT / "cpu", group, CGROUP_V1_QUOTA_FILES)


def _read_quotas(root: Path, group: Path, file_names: tuple[str, ...]) -> Iterator[int]:
    for directory in (group, *group.parents):
        paths = [root / directory / name for name in file_names]
        if all(os.access(path, os.R_OK) for path in paths):
            quota, period = " ".join(path.read_text() for path in paths).split()
            if quota.isdigit():  # "max" or "-1" means unlimited
                yield math.ceil(int(quota) / int(period))


def resolve_thread_count(requested_count: int | None) -> int:
    """Return `requested_count` capped at the usable cores, or all usable cores for None.

    Results do not depend on the thread count, so the cap affects only speed.
    """
    if requested_count is not None and requested_count < 1:
        raise InputError(f"threads must be >= 1, got {requested_count}")
    return min(requested_count or MAX_THREADS, count_usable_cores(), MAX_THREADS)
