"""Hash, group, sample, check and move rows."""
