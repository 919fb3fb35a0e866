"""Chooses how a product is computed. It is pure, and needs neither torch nor Triton."""
