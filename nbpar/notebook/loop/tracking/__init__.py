"""This folder follows objects and files while a loop runs, in the kernel and in the workers."""
