"""What `swap` does to a model. All of it goes into _kgen_swap.py."""
