"""Records the products of any script, for `kgen scan`."""
