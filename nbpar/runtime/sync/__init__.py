"""The state of the kernel's process that a worker takes on. Both sides use this package."""
