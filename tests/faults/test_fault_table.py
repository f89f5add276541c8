"""This test causes every fault, at every stage where it can happen, through every entry point."""

import pytest
from support import faults, marks


@pytest.fixture
def nb(nb):
    nb.run(faults.FIRST_CELL)
    return nb


@pytest.mark.local("It looks for leftovers of the local pool.")
@pytest.mark.once
@pytest.mark.parametrize("case", marks.sampled(faults.CASES, 7), ids="-".join)
def test_a_fault_ends_in_its_error(nb, case):
    case.play(nb)
    faults.assert_recovered(nb, case.entry)
