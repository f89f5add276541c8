"""This package keeps the results of `nbpar.map(..., to=)` on disk. docs/store.md has the format."""
