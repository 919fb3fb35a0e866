"""Finds what a transformers model needs, for `kgen adopt`."""
