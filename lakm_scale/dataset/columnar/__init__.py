"""Transpose a dataset, and run a function on each (cluster, feature) column."""
