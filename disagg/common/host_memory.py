"""The host memory that this process may still take, within its container's or service's limit."""

import contextlib
from pathlib import Path, PurePosixPath

import psutil

# By a line's controllers in /proc/self/cgroup, which are none in cgroup v2: the limit's file, and
# the statistics of what cannot be reclaimed. The page cache can, and a checkpoint fills it.
_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: the least of the machine's available memory and of what each cgroup has left."""
    left, own = [psutil.virtual_memory().available], root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _FILES:
            continue
        (limit, held), group = _FILES[controllers], PurePosixPath(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                left.append(
                    int((folder / limit).read_text()) - sum(int(used.get(n, 0)) for n in held)
                )
    return max(0, min(left))
