"""Expand paths, globs, directories and archives into an ordered list of input files."""
