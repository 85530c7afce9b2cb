"""How much memory this process may use: the machine's, or less in a container or a cluster's job."""

from contextlib import suppress
from pathlib import Path

import psutil

CONTROL_GROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # without a limit, it holds "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files() -> list[Path]:
    """The files that give the memory limits of this process's cgroup and its parents, in cgroup v1 or v2."""
    groups = {Path("/")}
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in MEMBERSHIPS.read_text().splitlines()):
            groups |= {Path(path), *Path(path).parents} if controllers == "" or "memory" in controllers else set()
    return [
        CONTROL_GROUPS / below / group.relative_to("/") / name
        for group in groups
        for below, name in [("", "memory.max"), ("memory", "memory.limit_in_bytes")]
    ]
