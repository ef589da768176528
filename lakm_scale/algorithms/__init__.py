"""The clustering algorithms. They run passes through a `JobContext`, and import neither Dask nor Zarr.

Start at `method` for the interface, `registry` for the list of methods, and `kmeans.auto` for the default one.
"""
