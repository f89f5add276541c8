"""Runs functions in worker processes. Every entry point of nbpar goes through this package.

`run`, `futures`, `monitor` and `pool` run in the kernel, and `worker` runs in a worker. Both sides
use `sync` and `common`. docs/architecture.md shows how the parts work together.
"""
