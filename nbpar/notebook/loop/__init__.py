"""`%%nbpar --loop`: a loop's body as two programs, one for the workers and one for the notebook.

`roles` finds the state that iterations share, and `split` writes the two programs. A worker
(`iterations`) records on a `tape` the values that the notebook's program needs, and `driver`
replays the tapes in order. The names of methods only guide the split; what makes it safe is
that both sides `watch` the objects that they assume unchanged.

Workers import part of this package, so this file imports nothing.
"""
