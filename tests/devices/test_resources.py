"""Cores and memory under control groups, with a folder in place of the kernel's files."""

import os

import pytest

from opgen._jit import compiler_count
from opgen_runtime import _resources
from opgen_runtime._devices import thread_count

pytestmark = pytest.mark.no_compile

GIB = 2**30
V2 = "30 23 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "37 36 0:33 {root} {folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
V1 += "40 36 0:36 {root} {folder}/memory rw - cgroup cgroup rw,memory\n"


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """A machine of 32 cores and 64 GiB."""

    def forget():
        _resources._core_limits.cache_clear()
        _resources.host_memory.cache_clear()

    def confine(mounts, membership, files, root="/"):
        for name, text in {
            "mountinfo": mounts.format(root=root, folder=tmp_path),
            "cgroup": membership,
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        forget()
        return thread_count(), _resources.host_memory() / GIB

    monkeypatch.setattr(_resources, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": GIB, "SC_PHYS_PAGES": 64}.get)
    monkeypatch.delenv("OPGEN_NUM_THREADS", raising=False)
    yield confine
    forget()


@pytest.mark.parametrize(
    ("cpu", "memory", "expected"),
    [
        ("max 100000", "max", (32, 64)),
        ("400000 100000", 2 * GIB, (4, 2)),
        ("150000 100000", 100 * GIB, (2, 64)),
        ("1000 100000", GIB, (1, 1)),
        ("6400000 100000", "", (32, 64)),
    ],
)
def test_a_containers_limits(confine, cpu, memory, expected):
    assert confine(V2, "0::/\n", {"cpu.max": f"{cpu}\n", "memory.max": f"{memory}\n"}) == expected


def test_the_tightest_of_nested_groups_holds(confine):
    files = {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000", "a/b/c/cpu.max": "800000 100000"}
    files |= {"a/memory.max": str(8 * GIB), "a/b/c/memory.max": str(4 * GIB), "other/memory.max": str(GIB)}
    assert confine(V2, "0::/a/b/c\n", files) == (3, 4)


@pytest.mark.parametrize(("quota", "cores"), [(250000, 3), (-1, 32)])
def test_version_1_with_the_containers_group_as_the_root(confine, quota, cores):
    files = {"cpu/cpu.cfs_quota_us": str(quota), "cpu/cpu.cfs_period_us": "100000"}
    files["memory/memory.limit_in_bytes"] = str(3 * GIB)
    assert confine(V1, "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n0::/\n", files, "/docker/1") == (cores, 3)


def test_without_control_groups_the_machine_is_the_limit(confine):
    assert confine("", "", {}) == (32, 64)


def test_no_more_compilers_run_than_memory_holds(confine):
    confine(V2, "0::/\n", {"memory.max": str(GIB)})
    assert compiler_count() == 2
