"""Finds the variables and modules that code uses, and sends functions and classes by value."""
