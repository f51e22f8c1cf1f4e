"""How much RAM this process may have."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from jupyter_gpumem.model.sizes import MIB, parse_size
from jupyter_gpumem.probes.counters.other_systems import commit_limit
from jupyter_gpumem.probes.counters.ram import available_bytes


class Limit(NamedTuple):
    bytes: int
    source: str


def ram_limit(configured: int | None = None, rss: int | None = None) -> Limit:
    """The tightest limit, as a figure to hold against RSS."""
    machine = Limit(commit_limit().total, "commit limit") if sys.platform == "win32" else _fixed_limit()
    limits = [machine, *environment_limits(os.environ), *_resource_limits(rss)]
    if configured:
        limits.insert(0, Limit(configured, "ram_limit"))
    return min(limits, key=lambda limit: limit.bytes)


def reachable_ram(configured: int | None, rss: int) -> int:
    """The limit, or less where other programs have taken the machine's RAM."""
    return min(ram_limit(configured, rss).bytes, rss + available_bytes())


@cache
def _fixed_limit() -> Limit:
    limits = [Limit(psutil.virtual_memory().total, "machine"), *cgroup_limits(Path("/"))]
    return min(limits, key=lambda limit: limit.bytes)


def cgroup_limits(root: Path) -> Iterator[Limit]:
    """The limits of this process's memory cgroup and of its ancestors, in the file system below `root`."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        controllers, _, group = membership.partition(":")[2].partition(":")
        if not controllers:
            mount, file, source = root / "sys/fs/cgroup", "memory.max", "cgroup v2"
        elif "memory" in controllers.split(","):
            mount, file, source = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes", "cgroup v1"
        else:
            continue
        # A container often sees its own group at the mount's top, under a name that does not exist there.
        path = PurePosixPath(group.lstrip("/"))
        for folder in (path, *path.parents):
            with suppress(OSError, ValueError):  # "max" means no limit
                if 0 < (limit := int((mount / folder / file).read_text())) < 2**60:
                    yield Limit(limit, source)


def environment_limits(environment: Mapping[str, str]) -> Iterator[Limit]:
    def number(name: str) -> int:
        text = environment.get(name, "")
        return int(text) if text.isdecimal() else 0

    cpus = number("SLURM_CPUS_ON_NODE") or number("SLURM_CPUS_PER_TASK")
    # SLURM's 0 means all of the node's memory.
    if mebibytes := number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * cpus:
        yield Limit(mebibytes * MIB, "SLURM")
    if text := environment.get("MEM_LIMIT"):
        with suppress(ValueError):
            if limit := parse_size(text):
                yield Limit(limit, "MEM_LIMIT")


def _resource_limits(rss: int | None) -> Iterator[Limit]:
    if sys.platform != "linux":  # macOS accepts these limits and does not enforce them
        return
    import resource

    for kind, counter in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            # These cap address space, so what is left of it is what RSS can still grow by.
            info = psutil.Process().memory_info()
            yield Limit((rss or info.rss) + max(0, cap - getattr(info, counter)), "rlimit")
