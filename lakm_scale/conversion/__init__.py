"""Convert input files and arrays to a store, in resumable tasks."""
