"""The code that runs only in a worker process."""
