"""k-means and k-center with outliers."""
