"""This package keeps the results of `nbpar.map(..., to=)` on disk.

docs/internals/store-format.md has the format.
"""
