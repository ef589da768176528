"""Learning-augmented k-median: one module for each method."""
