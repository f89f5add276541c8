"""This package holds everything that needs IPython."""
