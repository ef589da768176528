"""Vectorized code that bounds the distances from a tile of rows to every center."""
