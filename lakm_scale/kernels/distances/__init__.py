"""Exact distances in float64, and the metrics built on them."""
