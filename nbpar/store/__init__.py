"""Results on disk: `nbpar.map(..., to=)` and `nbpar.load`. docs/store.md has the format."""
