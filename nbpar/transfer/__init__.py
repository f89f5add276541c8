"""Transfer turns objects into bytes plus shared segments, and back. It starts no processes."""
