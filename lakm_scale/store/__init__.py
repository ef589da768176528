"""Stores (Zarr v3 groups of segments whose rows are grouped by predicted cluster), label arrays and exports."""
