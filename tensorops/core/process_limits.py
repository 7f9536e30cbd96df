"""The cores and the memory that this process may use, which in a container are less than the machine's."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from functools import cache

from .errors import unless_the_system_refuses

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_MEMBERSHIPS, _GROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"
# The files that hold a group's limit and its use, and the prefix of its statistics, in cgroup v2 and in v1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def _text(*path: str) -> str:
    """Empty where the system has no such file."""
    with unless_the_system_refuses(), open(os.path.join(*path), encoding="utf-8", errors="surrogateescape") as file:
        return file.read().strip()
    return ""


def _groups(controller: str) -> Iterator[str]:
    """The folders of this process's control group and of all above it. A container sees its own as the root."""
    for line in _text(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = [part for part in path.split("/") if part not in ("", "..")]
            for depth in range(len(parts) + 1):
                yield os.path.join(_GROUPS, controller if controllers else "", *parts[:depth])


@cache
def _core_quota() -> float:
    quotas = [math.inf]
    for group in _groups("cpu"):
        shares = _text(group, "cpu.max").split() or [_text(group, f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        if all(map(str.isdigit, shares)):
            quotas.append(math.ceil(int(shares[0]) / int(shares[1])))
    return min(quotas)


@cache
def _with_openmp_places(affinity: frozenset[int]) -> frozenset[int]:
    """An OpenMP that binds its threads pins the main one to the first of its places. The others are ours too."""
    from threadpoolctl import ThreadpoolController

    cores = set(affinity)
    for runtime in ThreadpoolController().select(user_api="openmp").lib_controllers:
        for place in range(runtime.dynlib.omp_get_num_places()):
            members = (ctypes.c_int * runtime.dynlib.omp_get_place_num_procs(place))()
            runtime.dynlib.omp_get_place_proc_ids(place, members)
            cores.update(members)
    return frozenset(cores)


def own_cores() -> frozenset[int]:
    """The numbers of the cores on which threads that work for the calling one may run."""
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(range(os.cpu_count() or 1))
    affinity = frozenset(os.sched_getaffinity(0))
    return _with_openmp_places(affinity) if any(map(os.environ.get, _BINDING_VARIABLES)) else affinity


def usable_cores() -> int:
    return int(min(len(own_cores()), _core_quota()))


def _room_in_groups() -> Iterator[int]:
    for group in _groups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            limit, used = _text(group, limit_file), _text(group, use_file)
            if limit.isdigit() and used.isdigit():
                # The use includes cached files, which the system drops before it refuses memory.
                counts = dict(line.split() for line in _text(group, "memory.stat").splitlines())
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield int(limit) - int(used) + cached


def free_host_bytes() -> int:
    """The least of what the machine, the process's control groups and its resource limits leave."""
    import psutil

    rooms = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        import resource

        use = psutil.Process().memory_info()
        limits = (
            (resource.getrlimit(resource.RLIMIT_AS)[0], use.vms),
            (resource.getrlimit(resource.RLIMIT_DATA)[0], use.data),
        )
        rooms += [limit - used for limit, used in limits if limit != resource.RLIM_INFINITY]
        rooms += _room_in_groups()
    return max(0, min(rooms))
