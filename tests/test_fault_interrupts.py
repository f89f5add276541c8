"""An interrupt at a sample of the points where one can land. The soak tries them all."""

import faults
import pytest


@pytest.mark.once
@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("entry", faults.ENTRIES)
def test_an_interrupt_at_any_point(nb, entry, twice):
    nb.run(faults.FIRST_CELL)
    faults.sweep_interrupts(nb, entry, 15, twice)
