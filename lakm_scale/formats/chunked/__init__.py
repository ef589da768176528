"""Chunked arrays: HDF5, Zarr and Dask."""
