"""This package says where a run's time went.

Every run records a `timeline`, at the cost of a few additions for each chunk. Nothing is worked out
until the user asks for the `report`. Then `limits` finds what held the run back, and `text` and
`picture` show it.
"""
