"""This package implements the system interface for Windows."""
