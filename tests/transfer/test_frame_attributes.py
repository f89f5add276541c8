"""This test checks that what the user sets on a pandas object travels with it."""

import pytest
from support import marks


@marks.pandas
@pytest.mark.once
@pytest.mark.full
def test_plain_attributes_go_there_and_back(nb):
    cell = """
        import pandas as pd, threading
        frame, series = pd.DataFrame({"sold": [1]}), pd.Series(["a"])
        frame.name, frame.lock, series.unit = "north", threading.Lock(), "kg"
        series.str
        [(name, back)] = nbpar.map(lambda given: (given.name, series), [frame])
        name, back.unit, back.str.upper().tolist()
        """
    assert nb.eval(cell) == ("north", "kg", ["A"])
