"""This package draws what nbpar shows in a notebook: output, progress and the widget."""
