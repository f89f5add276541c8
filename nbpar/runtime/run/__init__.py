"""The kernel's side of one run: its driver, its scheduler, its output and its errors."""
