"""These tests read a container's limits from the files of cgroup v1 and v2."""

import pytest
from support.containers import V1_CPU, V1_MEMORY, V2, container

from nbpar.system import cgroups


@pytest.mark.parametrize(
    ("layout", "files", "quota"),
    [
        (V2, {"pod/box/cpu.max": "150000 100000\n"}, 1.5),
        (V2, {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "100000 100000\n"}, 1),
        (V2, {"cpu.max": "200000 100000\n"}, 2),
        (V2, {"pod/box/cpu.max": ""}, None),
        (V2, {"pod/box/cpu.max": "garbage"}, None),
        (V1_CPU, {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        (V1_CPU, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        (V1_CPU, {"cpu/cpu.cfs_quota_us": "", "cpu/cpu.cfs_period_us": ""}, None),
        (("", ""), {}, None),
    ],
)
def test_the_containers_cpu_quota(tmp_path, layout, files, quota):
    assert cgroups.cpu_quota(container(tmp_path, layout, files)) == quota


@pytest.mark.parametrize(
    ("layout", "files", "expected"),
    [
        (
            V2,
            {
                "pod/box/memory.max": "900",
                "pod/box/memory.current": "500",
                "pod/box/memory.stat": "anon 1\ninactive_file 150\nactive_file 50",
            },
            (900, 300),
        ),
        (
            V2,
            {"pod/box/memory.max": "max", "pod/memory.max": "800", "pod/memory.current": "700"},
            (800, 700),
        ),
        (V2, {"pod/box/memory.max": ""}, None),
        (
            V1_MEMORY,
            {
                "memory/box/memory.limit_in_bytes": "900",
                "memory/box/memory.usage_in_bytes": "500",
                "memory/box/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
            },
            (900, 400),
        ),
        (V1_MEMORY, {"memory/box/memory.limit_in_bytes": "9223372036854771712"}, None),
    ],
)
def test_the_containers_memory(tmp_path, layout, files, expected):
    assert cgroups.memory_use(1000, container(tmp_path, layout, files)) == expected
