"""Binary formats with rows of a fixed size."""
