"""This package runs a call in the background, for ``background=True`` and `--background`.

Every entry point prepares a `Work`, which is the same with or without a job. A job opens the work's
run in the caller's thread. That is when the variables are pickled and the items copied, and it is
where a library's thread-local settings and an iterator's open handles belong. Only then does a
thread of its own drive the run and build the result.
"""
