"""This package runs functions in worker processes, for every entry point of nbpar.

`run`, `futures`, `monitor` and `pool` run in the kernel, and `worker` runs in a worker. Both sides
use `sync` and `common`. docs/internals/architecture.md shows how the parts work together.
"""
