"""This folder finds the names that a loop uses, and those that carry state between iterations."""
