"""This folder gives a worker the state of the kernel's process. Both sides use it."""
