"""This folder runs the workers' program of a split loop, and checks what it does."""
