"""This test plays a few random faults on one kernel. `tools/soak.py` plays a thousand."""

import pytest
from support.random_faults import soak


@pytest.mark.local("It looks for leftovers of the local pool.")
@pytest.mark.once
@pytest.mark.full
def test_random_faults_leave_the_kernel_as_it_was(new_kernel):
    # The other fault tests run on the template, where there is one, so this uses spawn.
    soak(new_kernel(NBPAR_START="spawn"), 20, seed=0)
