"""Per-cluster sums from which a pass computes better centers."""
