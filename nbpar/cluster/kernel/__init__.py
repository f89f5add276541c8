"""These modules run in the kernel, where they make a Dask cluster look like a pool of workers."""
