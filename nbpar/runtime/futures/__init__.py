"""This folder is the kernel's side of an executor or a pool, which takes calls as they come."""
