"""The short form of soak.py."""

import soak


def test_random_faults_leave_the_kernel_as_it_was(new_kernel):
    soak.soak(new_kernel(), 20, seed=0)
