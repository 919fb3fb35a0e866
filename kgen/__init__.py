"""kgen writes standalone, readable Triton modules."""

__version__ = "0.3.0"
