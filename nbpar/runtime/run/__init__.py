"""This folder is the kernel's side of one run: its driver, scheduler, output and errors."""
