"""Finds out which names a loop uses, and which carry state between iterations."""
