"""The host's memory, within the limits of a container or a Slurm job."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, which version 2 leaves blank: the limit's file, and the use that stays.
_VERSIONS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())])


def _limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of each control group that this process is in."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller in _VERSIONS:
            name, held = _VERSIONS[controller]
            for group in (path := Path(own.lstrip("/")), *path.parents):
                file = _GROUPS / controller / group / name
                if file.exists() and (limit := file.read_text().strip()).isdigit():
                    uses = file.with_name("memory.stat")  # which a sandbox may lack
                    lines = uses.read_text().splitlines() if uses.exists() else []
                    yield int(limit), int(dict(map(str.split, lines)).get(held, 0))
