"""Limits that a container, Slurm or systemd has set: on this process's cgroup, or on one above."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def memory_limits(root: Path) -> list[int]:
    found = _read(root, "memory", v1=["memory.limit_in_bytes"], v2=["memory.max"])
    return [nbytes for (nbytes,) in found]


def core_limits(root: Path) -> list[int]:
    found = _read(root, "cpu", v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"], v2=["cpu.max"])
    return [max(1, quota // period) for quota, period in found]


def _read(root: Path, controller: str, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """The numbers in those files, for each group that sets a limit. "max" and -1 are none."""
    membership = root / "proc/self/cgroup"
    lines = membership.read_text() if membership.exists() else ""
    for controllers, group in re.findall(r"(?m)^\d+:([^:]*):/(.*)", lines):
        if controllers and controller not in controllers.split(","):
            continue
        mount, names = (controller, v1) if controllers else ("", v2)
        for above in [Path(group), *Path(group).parents]:
            folder = root / "sys/fs/cgroup" / mount / above
            with suppress(OSError):
                words = [word for name in names for word in (folder / name).read_text().split()]
                if words and all(map(str.isdigit, words)):
                    yield list(map(int, words))
