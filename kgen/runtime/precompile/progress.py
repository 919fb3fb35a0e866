"""Progress"""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


def _say(text: str) -> None:
    print(text, file=sys.stderr)  # Only the cache's path goes to stdout.


def _in_threads(
    label: str, work: Callable, items: Sequence, threads: int | None = None
) -> list:
    """What `work` returns for each item."""
    results = []
    with ThreadPoolExecutor(threads) as pool:
        for done, result in enumerate(pool.map(work, items), 1):
            results.append(result)
            if done * 10 % len(items) < 10:  # At each tenth.
                _say(f"{label}: {done}/{len(items)}")
    return results
