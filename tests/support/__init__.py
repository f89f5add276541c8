"""This package holds the harnesses and the tables of cases that the tests and tools share."""
