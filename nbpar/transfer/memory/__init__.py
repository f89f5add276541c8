"""This folder manages the shared memory in which the bytes of arrays and tensors travel."""
