"""Everything that needs IPython."""
