"""Serial numba loops over plain arrays. They release the GIL, so threads run them side by side."""
