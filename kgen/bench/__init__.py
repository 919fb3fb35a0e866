"""`kgen bench`: check a generated module's results, then time it against torch."""
