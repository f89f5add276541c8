"""This folder finds the variables, modules and classes that a piece of code uses."""
