"""An external merge sort of Arrow tables by cluster, distance and input row."""
