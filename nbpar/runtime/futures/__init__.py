"""The kernel's side of an executor or a pool, which takes single calls as they come."""
