"""Everything that nbpar draws in a notebook: output, progress and the widget."""
