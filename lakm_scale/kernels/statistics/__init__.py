"""Order statistics and window scans over columns of values."""
