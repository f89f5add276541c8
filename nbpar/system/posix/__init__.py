"""This package implements the system interface for Linux and macOS."""
