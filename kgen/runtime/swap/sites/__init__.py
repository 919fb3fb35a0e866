"""The kinds of site, one in each file."""
