"""This folder has the types and helpers that both the kernel and a worker use."""
