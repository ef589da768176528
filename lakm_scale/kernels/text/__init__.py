"""Parse delimited text and decimal numbers."""
