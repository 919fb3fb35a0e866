"""Triton functions. They import nothing else of the runtime."""
