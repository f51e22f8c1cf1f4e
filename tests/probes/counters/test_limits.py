import sys

import pytest

from jupyter_gpumem.model.sizes import GIB, MIB
from jupyter_gpumem.probes.counters.limits import cgroup_limits, environment_limits, ram_limit
from tests.support.kernel import Kernel

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
UNSET_V1 = "9223372036854771712"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (
            "0::/user/job",
            {f"{V2}/user/job/memory.max": "max", f"{V2}/user/memory.max": 4 * GIB},
            (4 * GIB, "cgroup v2"),
        ),
        ("0::/a/b", {f"{V2}/a/b/memory.max": GIB, f"{V2}/a/memory.max": 4 * GIB}, (GIB, "cgroup v2")),
        ("0::/", {f"{V2}/memory.max": "max"}, None),
        ("3:cpu:/x\n4:memory:/docker/abc", {f"{V1}/memory.limit_in_bytes": 2 * GIB}, (2 * GIB, "cgroup v1")),
        ("4:memory:/job", {f"{V1}/job/memory.limit_in_bytes": UNSET_V1}, None),
        ("garbage", {}, None),
    ],
)
def test_cgroup(tmp_path, membership, files, expected):
    for name, content in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert min(cgroup_limits(tmp_path), default=None) == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "4096"}, [(4 * GIB, "SLURM")]),
        ({"SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "4"}, [(2 * GIB, "SLURM")]),
        ({"SLURM_MEM_PER_NODE": "0"}, []),
        ({"SLURM_MEM_PER_CPU": "512"}, []),
        ({"MEM_LIMIT": "1073741824"}, [(GIB, "MEM_LIMIT")]),
        ({"MEM_LIMIT": "plenty"}, []),
    ],
)
def test_environment(environment, expected):
    assert list(environment_limits(environment)) == expected


def test_the_tightest_wins(monkeypatch):
    monkeypatch.setenv("MEM_LIMIT", str(200 * MIB))
    assert ram_limit(100 * MIB) == (100 * MIB, "ram_limit")
    assert ram_limit(300 * MIB) == (200 * MIB, "MEM_LIMIT")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.kernel
def test_an_address_space_limit_counts_as_the_room_that_it_leaves():
    with Kernel() as kernel:
        kernel.ok("""
            import psutil, resource
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, resource.RLIM_INFINITY))
        """)
        ram = kernel.report()["memory"]["ram"]
    assert ram["limit_source"] == "rlimit"
    assert ram["limit"] - ram["rss"] == pytest.approx(512 * MIB, abs=140 * MIB)  # a thread may take a new malloc arena
