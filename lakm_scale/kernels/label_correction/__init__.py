"""The row loops of label correction: projections, neighbor votes and likelihoods."""
