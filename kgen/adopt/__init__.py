"""Finds what a model needs, for `kgen adopt`."""
