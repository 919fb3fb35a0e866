"""Turns a call into a plan of launches, and runs that."""
