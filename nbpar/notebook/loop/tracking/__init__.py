"""Follows objects and files while a loop runs. Both the kernel and a worker use this."""
