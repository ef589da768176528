"""Outputs that copy the rows of the input: grouped by cluster, representatives and balanced samples."""
