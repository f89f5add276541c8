"""This package is the joblib backend "nbpar". Each call of a `Parallel` object is one map.

joblib reads a few tasks ahead, submits them in batches, and submits one more batch whenever it is
told that one has finished. A `BatchFeed` makes those tasks the items of an ordinary run. So the
functions and their globals are sent once, an error names one task, and the widget counts tasks.

    backend   what joblib calls: the number of workers, the options, and a call's start and end
    calls     runs one call, in the caller's thread for a list and in the background for a generator
    batches   the feed and the scheduler
    arguments spares the work for an argument that every task has
    inputs    finds how many tasks there are, and whether reading them may change their arguments
    runner    calls a task in a worker

A worker loads `backend` along with joblib, and seldom needs the kernel's side of the runtime. The
imports that would load that side are therefore inside functions.
"""

# This comes first, because it makes nbpar register the backend, which imports `backend`.
import joblib  # noqa: F401
