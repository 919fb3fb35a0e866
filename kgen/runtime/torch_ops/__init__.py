"""The ties to torch: checks, autograd, autocast, compilers and DTensor."""
