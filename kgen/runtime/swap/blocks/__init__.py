"""Finding out what a decoder block computes."""
