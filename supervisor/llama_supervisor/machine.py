"""Read the CPUs and memory that this process may use. The engine itself ignores cgroup limits."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

ROOT = Path("/")


@dataclass(frozen=True)
class Machine:
    """A figure is None if unknown, as cores are outside Linux. The reasons appear in messages."""

    cores: int | None
    cores_reason: str
    memory: int | None  # bytes
    memory_reason: str
    dedicated: bool = True  # whether that memory was given to us, or is shared with other programs
    installed: int | None = None  # all memory of the host, which the engine takes to be its own


def read_machine(
    root: Path = ROOT, affinity: set[int] | None = None, *, allowed: int | Fraction | None = None
) -> Machine:
    """`allowed` is LLAMA_GATEWAY_MEMORY: bytes, or a share of the cgroup's or the host's memory."""
    if affinity is None and hasattr(os, "sched_getaffinity"):
        affinity = os.sched_getaffinity(0)
    cores = [(max(1, int(q)), f"the cgroup's quota is {q:g} CPUs") for q in _cpu_quotas(root)]
    if affinity:
        count = _physical_cores(root, affinity)
        cores.append((count, f"physical cores that this process may run on: {count}"))
    installed = _meminfo(root, "MemTotal") or os.sysconf("SC_PHYS_PAGES") * os.sysconf(
        "SC_PAGESIZE"
    )
    # cgroup v1 writes "no limit" as a huge number.
    limits = [(size, "the cgroup's limit") for size in _memory_limits(root) if size < installed]
    if isinstance(allowed, Fraction):
        allowed = int(allowed * min(limits, default=(installed, ""))[0])
    if allowed:
        limits.append((allowed, "LLAMA_GATEWAY_MEMORY"))
    available = (_meminfo(root, "MemAvailable") or installed, "the memory available")
    memory, why = min([*limits, available], key=lambda limit: limit[0])
    threads, threads_why = min(cores, default=(None, ""))
    return Machine(threads, threads_why, memory, why, bool(limits), installed)


def is_in_memory(folder: Path, root: Path = ROOT) -> bool:
    """Whether files in this folder take memory, as they do on a tmpfs."""
    mounts = (line.split() for line in read(root / "proc/self/mounts").splitlines())
    kinds = {mount[1]: mount[2] for mount in mounts}
    nearest = next((str(each) for each in (folder, *folder.parents) if str(each) in kinds), "")
    return kinds.get(nearest) in ("tmpfs", "ramfs")


def cpu_flags(root: Path = ROOT) -> frozenset[str]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", read(root / "proc/cpuinfo"), re.MULTILINE)
    return frozenset(listed[1].split() if listed else ())


def read(path: Path) -> str:
    """Return a system file's text, or an empty string if this system has no such file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _meminfo(root: Path, name: str) -> int:
    listed = re.search(rf"{name}: +(\d+) kB", read(root / "proc/meminfo"))
    return int(listed[1]) * 1024 if listed else 0


def _physical_cores(root: Path, affinity: set[int]) -> int:
    """Hyperthreads and efficiency cores are not counted, because they slow the other threads."""
    fast = _cpu_list(read(root / "sys/devices/cpu_core/cpus"))
    folder = root / "sys/devices/system/cpu"
    cpus = affinity & fast or affinity
    return len({read(folder / f"cpu{n}/topology/thread_siblings_list") or n for n in cpus})


def _cpu_list(text: str) -> set[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        v1 = f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) ([1-9]\d*)", read(group / "cpu.max") or v1):
            yield int(quota[1]) / int(quota[2])


def _memory_limits(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (text := read(group / name)).isdecimal():
                yield int(text)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, v1 or v2, since any may hold the limit.

    A container often has its own cgroup mounted as the root, and then only the last path exists.
    """
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (top / each for each in (group, *group.parents))
