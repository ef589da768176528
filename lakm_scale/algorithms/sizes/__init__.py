"""Limits on cluster sizes and on changed labels, and the refresh of an earlier clustering."""
