"""A *held value* is one that a worker keeps from run to run, so that it need not be rebuilt.

Rebuilding a large dict in every worker can take longer than the work, and a compiled function that is
rebuilt must be compiled again. But a kept copy can go wrong in two ways: the notebook may change its
value, or a worker may change its copy.

So each held value has a key, and a pickle refers to it by that key alone. For a changed value the
kernel has another key. A worker that lacks a key asks for the value, and after a run it drops each
copy that the run has changed (`runtime.held`). There are three kinds.

    kind                          key                            held until
    an object from `nbpar.pin`    random, since it is fixed      the notebook drops it
    a long list, tuple or dict    a digest of its contents       a run does without it, or a minute
    a compiled function           a digest of all that it reads  the notebook drops or changes it

`offers` has what they share, `plain` has the long containers, and `compiled` the functions.
`selection` picks those two kinds from among a run's variables.
"""
