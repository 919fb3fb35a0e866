"""Quantised weights, with one file for each kind."""
