"""Read and encode columns of labels and weights."""
