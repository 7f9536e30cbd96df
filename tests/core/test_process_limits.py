import os
import subprocess
import sys

import pytest

from tensorops.core import process_limits

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")
MIB = 2**20
GROUPS = {
    "v2, limited by a parent": (
        "0::/jobs/one",
        {
            "jobs/one/memory.max": "max",
            "jobs/one/memory.current": MIB,
            "jobs/one/cpu.max": "max 100000",
            "jobs/memory.max": 100 * MIB,
            "jobs/memory.current": 90 * MIB,
            "jobs/memory.stat": f"anon 5\ninactive_file {20 * MIB}\nactive_file {10 * MIB}",
            "jobs/cpu.max": "50000 100000",
        },
    ),
    "v1, in a container": (
        "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc",
        {
            "memory/memory.limit_in_bytes": 100 * MIB,
            "memory/memory.usage_in_bytes": 70 * MIB,
            "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {10 * MIB}",
            "cpu/cpu.cfs_quota_us": 100000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ),
}


@on_linux
@pytest.mark.parametrize("kind", GROUPS)
def test_control_groups_bound_memory_and_cores(kind, tmp_path, monkeypatch):
    memberships, files = GROUPS[kind]
    for name, content in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(process_limits, "_MEMBERSHIPS", str(tmp_path / "memberships"))
    monkeypatch.setattr(process_limits, "_GROUPS", str(tmp_path))
    monkeypatch.setattr(process_limits, "_core_quota", process_limits._core_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert (process_limits.free_host_bytes(), process_limits.usable_cores()) == (40 * MIB, 1)


def output_of(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
    return done.stdout.strip()


@on_linux
def test_affinity_bounds_the_cores():
    script = """
import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from tensorops.core.target import CPU
print(CPU.processors)
"""
    assert output_of(script) == "1"


@on_linux
@pytest.mark.parametrize(("limit", "use"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_call_is_sliced_to_fit_a_resource_limit(limit, use):
    script = f"""
import resource, numpy as np, psutil, tensorops as to
a = np.ones((9000, 2)); np.ones((300, 300)) @ np.ones((300, 300))
resource.setrlimit(resource.{limit}, (psutil.Process().memory_info().{use} + 400 * 2**20,) * 2)
print(to.contract("ij,kj,kl->il", a, a, a, optimize=False, device="cpu")[0, 0])
"""
    assert output_of(script) == "18000.0"
