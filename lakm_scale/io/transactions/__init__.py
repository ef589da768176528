"""Exclusive, atomic and resumable writing of an output, on storage with and without rename."""
