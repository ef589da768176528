"""Delimited text: dialect detection and parsing."""
