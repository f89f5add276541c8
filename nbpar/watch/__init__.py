"""This package samples the tree of processes, finds leaks in it, and limits its size."""
