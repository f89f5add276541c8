"""These tests call Windows's own functions for the commit charge and for private memory."""

import sys

import psutil
import pytest

from nbpar import system
from nbpar.system import usage

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def test_the_commit_limit_covers_the_memory():
    from nbpar.system.windows.memory import _page_file_settings, commit

    assert all(setting[1] == ":" for setting in filter(None, _page_file_settings()))
    limit, charge = commit()
    assert limit > 0.9 * psutil.virtual_memory().total
    assert 0 < charge < limit
    assert system.memory().commit_spare < limit


def test_reading_a_segment_is_not_private_memory_but_allocating_is():
    size, process = 128 << 20, psutil.Process()
    segment = system.create_segment(size)
    before = usage.quick(process)[0]
    view = system.map_segment(segment, size, "private")
    assert not any(view[::4096])
    assert usage.quick(process)[0] - before < size / 4
    held = b"x" * size
    assert usage.quick(process)[0] - before > len(held) * 0.75


def test_a_view_that_cannot_be_committed_is_explained(monkeypatch):
    import ctypes

    from nbpar.system.windows import api

    def refuse(*_):
        raise ctypes.WinError(1455)

    monkeypatch.setattr(api, "MapViewOfFile", refuse)
    with pytest.raises(OSError, match="Use fewer workers, or enlarge the page file"):
        system.map_segment(system.create_segment(4096), 4096, "private")
