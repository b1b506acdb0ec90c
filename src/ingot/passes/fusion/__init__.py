"""Groups the nodes of a Graph into kernels."""
