"""The user's mistakes. Each message names the fix, and none is shown as a traceback."""


class UsageError(ValueError):
    """Flags that make no sense. Exit code 2."""


class Refusal(Exception):
    """A check failed, or a write was refused. Exit code 1."""
