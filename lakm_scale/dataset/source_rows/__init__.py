"""The rows of an input with all of their columns, for outputs that copy them."""
