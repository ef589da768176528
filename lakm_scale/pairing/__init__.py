"""Pair labels and weights with the points, by id or by position."""
