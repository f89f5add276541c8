"""This folder splits a loop's body into one program for the workers and one for the kernel."""
