"""These tests imitate each system's rules for memory, with laid-out files and mocks."""

import functools
import sys
from types import SimpleNamespace

import psutil
import pytest
from support.containers import V1_MEMORY, V2, container

from nbpar.doctor.memory_rules import check_memory_rules
from nbpar.errors import MemoryLimitError
from nbpar.runtime.common.options import Options
from nbpar.runtime.run import guard_errors
from nbpar.system import capacity, cgroups, macos, page_files, smaps, usage
from nbpar.transfer.costs import VariableCost
from nbpar.transfer.memory.segment_cache import require_room

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def imitate(monkeypatch):
    """Return a function that makes this a machine of some system, with 10 of 16 GiB available."""

    def become(platform):
        if sys.platform != "linux" or capacity.disk_for_segments() is not None:
            pytest.skip("the other systems are imitated on Linux")
        whole = SimpleNamespace(total=16 * GIB, available=10 * GIB, wired=2 * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: whole)
        for module in (capacity, usage):
            monkeypatch.setattr(module, "sys", SimpleNamespace(platform=platform))
        monkeypatch.setattr(usage, "IS_GVISOR", False)
        monkeypatch.setattr(cgroups, "_memory_groups", lambda root: ())
        cgroups._settings_in_period.cache_clear()

    yield become
    cgroups._settings_in_period.cache_clear()


@pytest.fixture
def in_container(imitate, monkeypatch, tmp_path):
    def enter(layout, files):
        imitate("linux")
        root = container(tmp_path, layout, {name: str(value) for name, value in files.items()})
        monkeypatch.setattr(
            cgroups, "_memory_groups", lambda _: [*cgroups._folders("memory", root)]
        )

    return enter


def process_with(rss, vms=0):
    return SimpleNamespace(pid=1, memory_info=lambda: SimpleNamespace(rss=rss, vms=vms, shared=0))


def test_a_group_that_is_throttled_is_limited(in_container):
    files = {"pod/box/memory.max": "max", "pod/memory.high": 2 * GIB, "pod/memory.current": GIB}
    in_container(V2, files)
    assert capacity.memory()[:3] == (2 * GIB, GIB, "container")
    assert "slowed down above 2.0 GiB (memory.high)" in check_memory_rules().text


@pytest.mark.parametrize(
    ("layout", "files"),
    [
        (
            V2,
            {
                "pod/box/memory.max": 2 * GIB,
                "pod/box/memory.current": 700 * MIB,
                "pod/box/memory.stat": f"slab_reclaimable {600 * MIB}\nslab_unreclaimable {MIB}",
            },
        ),
        (
            V1_MEMORY,
            {
                "memory/box/memory.limit_in_bytes": 2 * GIB,
                "memory/box/memory.usage_in_bytes": 700 * MIB,
                "memory/box/memory.kmem.usage_in_bytes": 600 * MIB,
            },
        ),
    ],
)
def test_cached_file_names_are_not_use(in_container, layout, files):
    in_container(layout, files)
    assert capacity.memory().used == 100 * MIB
    assert "600 MiB of cached file names" in check_memory_rules().text


@pytest.mark.parametrize("together", [0, 1])
def test_a_group_that_dies_together_gets_a_wider_margin(in_container, together):
    files = {"memory.max": 4 * GIB, "memory.current": 3700 * MIB, "memory.oom.group": together}
    in_container(V2, {f"pod/box/{name}": value for name, value in files.items()})
    assert (capacity.memory().spare < 0) == together
    finding = check_memory_rules()
    assert finding.verdict.name == ("WARNING" if together else "OK")
    assert ("memory.oom.group" in finding.text) == together


def mapping(path, pss, clean=0, dirty=0, anonymous=0):
    sizes = {"Pss": pss, "Pss_Dirty": 7, "Private_Clean": clean, "Private_Dirty": dirty}
    lines = (f"{name}:   {kib} kB\n" for name, kib in (sizes | {"Anonymous": anonymous}).items())
    return f"7f00-7fff rw-p 00000000 00:01 12   {path}\n{''.join(lines)}VmFlags: rd wr\n".encode()


@pytest.mark.parametrize(
    ("text", "kib"),
    [
        (mapping("", 60, dirty=40, anonymous=80), (40, 60, 0)),
        (mapping("/usr/lib/libm.so.6", 30, clean=10), (10, 30, 0)),
        (mapping("/dev/zero (deleted)", 50, dirty=50), (50, 50, 0)),
        (mapping("/data/read me.npy", 500, clean=500), (0, 0, 0)),
        (mapping("/data/written.npy", 500, dirty=500), (0, 0, 0)),
        (mapping("/data/copied.npy", 500, clean=480, dirty=20, anonymous=20), (20, 20, 0)),
        (mapping("/memfd:nbpar (deleted)", 500, dirty=500, anonymous=8), (8, 8, 492)),
    ],
)
def test_what_a_mapping_counts_for(text, kib):
    assert smaps.add_up(text * 2) == tuple(2 * size << 10 for size in kib)


def test_under_gvisor_a_segment_is_not_each_readers_own(imitate, monkeypatch):
    imitate("linux")
    text = mapping("", 40, dirty=40, anonymous=40) + mapping("/memfd:nbpar", 900, dirty=900)
    monkeypatch.setattr(usage, "IS_GVISOR", True)
    monkeypatch.setattr(usage, "_read_smaps", lambda pid: text)
    assert usage.quick(process_with(940 << 10)) == (40 << 10, 940 << 10)
    assert usage.exact(process_with(940 << 10)) == (40 << 10, 40 << 10, 0)
    assert "gVisor" in check_memory_rules().text


@pytest.fixture
def mac(imitate, monkeypatch):
    def become(footprint=GIB, pressure=macos.Pressure.NORMAL, disk=100 * GIB):
        def rusage(pid, flavor, words):
            words[9] = footprint

        def sysctl(name, level, *_):
            level[0] = pressure

        imitate("darwin")
        libc = SimpleNamespace(proc_pid_rusage=rusage, sysctlbyname=sysctl)
        monkeypatch.setattr(macos, "_libc", lambda: libc)
        monkeypatch.setattr(macos, "_family", lambda *_: [1, 2])
        monkeypatch.setattr(macos, "free_disk", lambda: disk)

    return become


@pytest.mark.parametrize(
    ("state", "is_short", "verdict"),
    [
        ({}, False, "OK"),
        ({"footprint": 7 * GIB}, True, "OK"),
        ({"pressure": macos.Pressure.WARNING}, False, "WARNING"),
        ({"pressure": macos.Pressure.CRITICAL}, True, "WARNING"),
        ({"disk": GIB}, False, "WARNING"),
        ({"pressure": macos.Pressure.WARNING, "disk": GIB}, True, "WARNING"),
    ],
)
def test_when_a_mac_is_short_of_memory(mac, state, is_short, verdict):
    mac(**state)
    assert (capacity.memory().spare < 0) == is_short
    assert check_memory_rules().verdict.name == verdict


def test_a_macs_compressed_pages_count(mac):
    mac(footprint=5 * GIB)
    assert usage.quick(process_with(GIB)) == (5 * GIB, 5 * GIB)


def test_a_macs_segments_need_disk_and_not_memory(mac):
    mac(disk=30 * GIB)
    require_room(20 * GIB)
    with pytest.raises(MemoryLimitError, match="Free some disk space"):
        require_room(29 * GIB)


@pytest.fixture
def windows(imitate, monkeypatch):
    def become(charge=10 * GIB, private=30 * MIB):
        imitate("win32")
        patch = functools.partial(monkeypatch.setattr, raising=False)
        patch(capacity, "COMMITS_EACH_VIEW", True)
        patch(capacity, "commit", lambda: (32 * GIB, charge))
        patch(usage, "memory", SimpleNamespace(private_working_set=lambda pid: private))

    return become


def test_on_windows_reading_shared_data_is_not_private(windows):
    windows()
    reader = process_with(rss=4 * GIB, vms=5 * GIB)
    assert (usage.quick(reader)[0], usage.exact(reader).private) == (30 * MIB, 30 * MIB)
    assert "can commit 21 GiB more" in check_memory_rules().text


def test_the_doctor_says_when_windows_is_too_old_to_tell(windows):
    windows(private=0)
    assert "Update Windows" in check_memory_rules().remedy


def test_the_guard_sees_commit_run_out_while_memory_is_free(windows):
    windows(charge=32 * GIB - MIB)
    assert capacity.memory().spare < 0
    assert "page file" in check_memory_rules().remedy


def group_of(size, **options):
    backend = SimpleNamespace(remote=False, memory=lambda host: capacity.memory())
    handles = [SimpleNamespace(worker=SimpleNamespace(host=None))] * size
    lease = SimpleNamespace(backend=backend)
    return SimpleNamespace(size=size, handles=handles, lease=lease, options=Options(**options))


def test_windows_has_room_for_only_so_many_readers(windows):
    windows()
    costs = [VariableCost("scans", "ndarray", 4 * GIB, 100)]
    assert guard_errors.workers_that_fit(costs, group_of(16)) == 5
    guard_errors.require_room_for_copies(costs, group_of(5))
    with pytest.raises(MemoryLimitError, match=r"(?s)`scans` is held once.*at most 5 workers"):
        guard_errors.require_room_for_copies(costs, group_of(16))


@pytest.mark.parametrize(
    ("shared", "copied", "limit", "fit"),
    [(4 * GIB, 0, None, 16), (0, 2 * GIB, None, 4), (0, 12 * GIB, None, 0), (0, GIB, 3 * GIB, 3)],
)
def test_how_many_workers_have_room_for_copies(imitate, shared, copied, limit, fit):
    imitate("linux")
    costs = [VariableCost("rows", "list", shared, copied)]
    assert guard_errors.workers_that_fit(costs, group_of(16, max_memory=limit)) == fit


@pytest.mark.parametrize(
    ("setting", "free", "growth"),
    [
        (r"?:\pagefile.sys", 500, 46),
        (r"C:\pagefile.sys 0 0", 500, 46),
        (r"?:\pagefile.sys", 5, 5),
        (r"C:\pagefile.sys 2048 8192", 500, 6),
        (r"C:\pagefile.sys 2048 2048", 500, 0),
        ("", 500, 0),
    ],
)
def test_how_far_the_page_file_can_grow(monkeypatch, setting, free, growth):
    disk = SimpleNamespace(total=1000 * GIB, free=free * GIB)
    monkeypatch.setattr(psutil, "disk_usage", lambda path: disk)
    assert page_files.room_to_grow([setting], 16 * GIB, 2 * GIB) == growth * GIB
