"""This folder has the code that runs in a worker process."""
