"""Sampling of the process tree, and the limits that act on the samples."""
