"""These tests compare `nbpar.apply` with pandas' own `apply` on random inputs."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from support import frame_cases

from nbpar.frames import items, pandas_parts

#: Set this variable to try more inputs.
EXAMPLES = int(os.environ.get("NBPAR_TEST_EXAMPLES", "100"))


@pytest.mark.parametrize("kind", ["frame", "series", "groups"])
def test_apply_equals_pandas(kind, monkeypatch):
    # Small frames then have several windows and several blocks of text.
    monkeypatch.setattr(items, "_WINDOW_CELLS", 10)
    monkeypatch.setattr(pandas_parts, "_BLOCK_ROWS", 4)
    worked = []

    @settings(max_examples=EXAMPLES)
    @given(frame_cases.calls(kind))
    def check(call):
        worked.append(frame_cases.check(call, workers=0))

    check()
    assert sum(worked) > 0.7 * len(worked)


@pytest.mark.needs("pandas")
@pytest.mark.once
@pytest.mark.full
@pytest.mark.local("The hosts do not have the tests' folder.")
@pytest.mark.parametrize("kind", ["frame", "series", "groups"])
def test_apply_in_workers_equals_pandas(nb, kind):
    reply = nb.run(
        f"""
        sys.path.append({str(Path(__file__).parents[1])!r})
        from hypothesis import HealthCheck, Phase, given, settings
        from support import frame_cases
        worked = []
        @settings(max_examples={EXAMPLES // 5}, derandomize=True, database=None, deadline=None,
                  phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(frame_cases.calls({kind!r}))
        def check(call): worked.append(frame_cases.check(call))
        try: check()
        finally: sys.path.pop()
        sum(worked) / len(worked)
        """
    )
    assert reply.result > 0.5
