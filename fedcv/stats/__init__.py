"""Statistics from sums over clients: moments, principal subspaces, least squares and k-means."""
