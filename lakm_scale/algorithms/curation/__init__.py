"""Label rows with their distances, and select rows from each cluster."""
