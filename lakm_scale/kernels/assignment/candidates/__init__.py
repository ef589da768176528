"""Search among lists of candidate centers: the n nearest centers, and approximate search."""
