"""Learns a model from a run of its script, and writes the patch that fuses it.

The script runs twice, each time in a process of its own. The first run is unchanged, and shows
where edits may help. The second has them all, and shows which of them fuse.
"""
