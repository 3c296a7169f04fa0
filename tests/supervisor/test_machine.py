from fractions import Fraction
from pathlib import Path

import pytest

from llama_supervisor.binary.gpu import find_nvidia, library_path
from llama_supervisor.machine import is_in_memory, read_machine
from tests.supervisor.support import GIB, write_tree

HOST = {"proc/meminfo": f"MemTotal: {80 << 20} kB\nMemAvailable:   {64 << 20} kB\n"}


@pytest.mark.parametrize(
    ("groups", "limits", "cores", "gib"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, 64),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 2 * GIB}, 2, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1, 64),
        ("0::/", {"cpu.max": "6400000 100000"}, 16, 64),
        ("0::/pod/box", {"pod/memory.max": GIB, "pod/box/memory.max": 4 * GIB}, 16, 1),
        (
            "4:memory:/docker/a:b\n1:cpu,cpuacct:/docker/a:b",
            {
                "cpu/cpu.cfs_quota_us": 300000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 3 * GIB,
            },
            3,
            3,
        ),
        (
            "4:memory:/\n1:cpu:/",
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 9223372036854771712,
            },
            16,
            64,
        ),
    ],
)
def test_cgroup_limits(tmp_path, groups, limits, cores, gib):
    files = {f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in limits.items()}
    write_tree(tmp_path, HOST | files | {"proc/self/cgroup": groups})
    machine = read_machine(tmp_path, set(range(16)))
    assert (machine.cores, machine.memory) == (cores, gib * GIB)
    assert machine.dedicated == (gib < 64)


@pytest.mark.parametrize(
    ("limit", "allowed", "gib"),
    [
        ("max", 6 * GIB, 6),
        ("max", Fraction(1, 2), 40),
        ("max", Fraction(1), 64),  # Other programs hold the rest.
        (8 * GIB, Fraction(1, 2), 4),
        (8 * GIB, 20 * GIB, 8),
    ],
)
def test_allowed_memory_is_ours_as_far_as_it_exists(tmp_path, limit, allowed, gib):
    write_tree(
        tmp_path, HOST | {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": str(limit)}
    )
    machine = read_machine(tmp_path, {0}, allowed=allowed)
    assert (machine.memory, machine.dedicated) == (gib * GIB, True)


def test_the_nearest_mount_says_whether_a_folder_is_memory(tmp_path):
    mounts = "a / ext4 rw 0 0\nb /tmp tmpfs rw 0 0\nc /tmp/disk xfs rw 0 0"
    write_tree(tmp_path, {"proc/self/mounts": mounts})
    folders = ("/tmp/a/b", "/tmp/disk/a", "/tmpx")
    assert [is_in_memory(Path(each), tmp_path) for each in folders] == [True, False, False]


def test_only_whole_fast_cores_count(tmp_path):
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_tree(tmp_path, {topology.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)})
    assert read_machine(tmp_path, set(range(8))).cores == 4
    assert read_machine(tmp_path, {0, 4, 1}).cores == 2
    write_tree(tmp_path, {"sys/devices/cpu_core/cpus": "0-7"})
    assert read_machine(tmp_path, set(range(12))).cores == 4


@pytest.mark.parametrize(
    ("driver", "older"),
    [("550.163.01", True), ("580.9.05", True), ("580.95.05", False), ("590.10", False)],
)
def test_compatibility_libraries_only_on_an_older_driver(tmp_path, driver, older):
    version = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue\nGCC version: 12.2.0"
    files = {
        "proc/driver/nvidia/version": version,
        "usr/local/cuda/compat/libcuda.so.580.95.05": "",
    }
    folder = write_tree(tmp_path, files) / "usr/local/cuda/compat"
    (folder / "libcuda.so.1").symlink_to("libcuda.so.580.95.05")
    assert find_nvidia({}, tmp_path) is None  # the host has a driver, but the container no GPU

    write_tree(tmp_path, {"dev/nvidia3": ""})
    added = library_path(find_nvidia({}, tmp_path), {"LD_LIBRARY_PATH": "/lib"})
    assert added == ({"LD_LIBRARY_PATH": f"{folder}:/lib"} if older else {})
    assert find_nvidia({"CUDA_VISIBLE_DEVICES": ""}, tmp_path) is None
