"""Inputs, references, accuracy, timing and compiling, for every command that needs a GPU."""
