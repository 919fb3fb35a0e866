"""The host code of ops that take several products. A module hands each its kernels."""
