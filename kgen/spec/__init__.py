"""What can be emitted: ops, flags, names and stored tuning."""
