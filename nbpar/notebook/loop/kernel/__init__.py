"""This folder runs a split loop from the kernel, and replays its iterations there."""
