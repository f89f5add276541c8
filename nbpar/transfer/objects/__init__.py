"""This folder answers questions about any object without running the user's code."""
