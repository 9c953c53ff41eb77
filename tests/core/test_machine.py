import math
import re
from pathlib import Path

import pytest

from distrl.core.machine import cpu_limit, memory_limit, usable_memory

V2, NO_LIMIT = ("/", "v2", "cgroup2", "rw"), 2**63 - 4096
CPU, MEMORY = ("cpu", "cgroup", "rw,cpu,cpuacct"), ("mem", "cgroup", "rw,memory")


def process(membership, mounts, files):
    """A directory like /proc/self."""
    lines = [
        f"36 27 0:32 {root} {place} rw,relatime shared:4 - {kind} cgroup {options}\n"
        for root, place, kind, options in [("/", "/", "ext4", "rw"), *mounts]
    ]
    for name, text in {"cgroup": membership, "mountinfo": "".join(lines), **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    return Path()


def quota(group, microseconds):
    return {f"{group}/cpu.cfs_quota_us": microseconds, f"{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "mounts", "files", "cores"),
    [
        ("0::/", [V2], {"v2/cpu.max": "150000 100000"}, 1.5),
        ("0::/", [V2], {"v2/cpu.max": "max 100000"}, math.inf),
        ("0::/pod/box", [V2], {"v2/pod/cpu.max": "200000 100000", "v2/pod/box/cpu.max": "max 100000"}, 2),
        (
            "5:memory:/x\n4:cpu,cpuacct:/named/by/the/host",
            [("/named/by/the/host", *CPU)],
            quota("cpu", 50000),
            0.5,
        ),
        ("4:cpu,cpuacct:/box/job", [("/box", *CPU)], quota("cpu", 400000) | quota("cpu/job", 100000), 1),
        ("4:cpu:/", [("/", *CPU)], quota("cpu", -1), math.inf),
        ("", [], {}, math.inf),
    ],
)
def test_the_cpu_limit_is_the_tightest_quota_of_either_version(membership, mounts, files, cores):
    assert cpu_limit(process(membership, mounts, files)) == cores


@pytest.mark.parametrize(
    ("membership", "mounts", "files", "size"),
    [
        ("0::/", [V2], {"v2/memory.max": 5}, 5),
        ("0::/", [V2], {"v2/memory.max": "max"}, math.inf),
        ("0::/a/b", [V2], {"v2/a/memory.max": 9, "v2/a/b/memory.max": 5, "v2/a/c/memory.max": 1}, 5),
        ("0::/a/b", [V2], {"v2/a/memory.max": 5, "v2/a/b/memory.max": "max"}, 5),
        (
            "4:memory:/job/step\n1:cpu:/other\n0::/",
            [V2, ("/", *CPU), ("/", *MEMORY)],
            {"mem/job/memory.limit_in_bytes": 5, "mem/job/step/memory.limit_in_bytes": NO_LIMIT},
            5,
        ),
        ("4:memory:/a\\x2db/job", [("/a\\134x2db", *MEMORY)], {"mem/job/memory.limit_in_bytes": 5}, 5),
        (
            "4:memory:/pod/box",
            [("/pod/box", *MEMORY)],
            {"mem/memory.stat": "rss 1\nhierarchical_memory_limit 5"},
            5,
        ),
        ("4:memory:/own", [("/other", *MEMORY)], {"mem/memory.limit_in_bytes": 5}, math.inf),
        ("", [], {}, math.inf),
    ],
)
def test_the_memory_limit_is_the_tightest_of_the_own_group_and_those_above(membership, mounts, files, size):
    assert memory_limit(process(membership, mounts, files)) == size


def test_usable_memory_is_within_the_limit_of_this_processs_own_group():
    membership = "".join(path.read_text() for path in Path("/proc/self").glob("cgroup"))
    names = {"memory": "memory/{}/memory.limit_in_bytes", "": "{}/memory.max"}
    paths = [
        Path("/sys/fs/cgroup", names[kind].format(f".{group}"))
        for kind, group in re.findall(r"^\d+:(memory|):(.*)$", membership, re.MULTILINE)
    ]
    limits = [int(text) for path in paths if path.exists() and (text := path.read_text().strip()) != "max"]
    if not limits:
        pytest.skip("needs a control group with a limit on memory")
    assert usable_memory() <= min(limits)
