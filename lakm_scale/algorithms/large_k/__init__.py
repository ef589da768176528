"""k-means training whose work for each row hardly grows with the number of clusters. `training` lists the steps."""
