"""Times two implementations against each other on a GPU that is limited by power."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import ceil
from statistics import median
from time import perf_counter

import torch

Calls = Sequence[Callable[[], object]]  # One call for each input set.
Readings = tuple[list[float], list[float]]

ROUNDS = 8
WINDOW_MS = 25  # How long a side runs in its turn.
SLOW_MS = 50  # A graph slower than this gets fewer rounds.
SLOW_ROUNDS = 3
GRAPH_MS = 1  # Against this, the few microseconds between two replays do not count.
MAX_CALLS = 256
GLANCES = 3


@dataclass(frozen=True)
class Graph:
    graph: torch.cuda.CUDAGraph
    calls: int
    ms: float

    def turn_us(self) -> float:
        replays = max(1, int(WINDOW_MS / self.ms))
        return 1e3 * replay_ms(self.graph, replays) / self.calls


def time_pair(first: Calls, second: Calls) -> tuple[float, float]:
    """Each side's median microseconds for a call."""
    readings = read_pair(first, second)
    return median(readings[0]), median(readings[1])


def read_pair(first: Calls, second: Calls) -> Readings:
    """Each side's microseconds for a call, in each round.

    Only two sides take turns: a slow third lets the card cool, and whichever runs after it gains
    several percent.
    """
    torch.cuda.empty_cache()  # A capture has a pool of its own, and cannot reclaim cached memory.
    graphs = [_prepare(first), _prepare(second)]
    slow = max(graph.ms for graph in graphs) > SLOW_MS
    turns = [graph.turn_us for graph in graphs]
    return _read_in_turn(turns[0], turns[1], SLOW_ROUNDS if slow else ROUNDS)


def time_eagerly(
    first: Callable[[], object], second: Callable[[], object], rounds: int = 2 * SLOW_ROUNDS
) -> tuple[float, float]:
    """As `time_pair`, for calls that no graph can hold. The host's time counts too."""

    def turn_us(call: Callable[[], object], count: int) -> float:
        torch.cuda.synchronize()
        start = perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return 1e6 * (perf_counter() - start) / count

    def turn(call: Callable[[], object]) -> Callable[[], float]:
        call()  # Compiles.
        return partial(turn_us, call, max(2, int(1e3 * WINDOW_MS / turn_us(call, 1))))

    return take_turns(turn(first), turn(second), rounds)


def glance(calls: Calls) -> float:
    """Rough microseconds for a call: enough to tell what is worth timing in a pair."""
    torch.cuda.empty_cache()
    graph = _prepare(calls)
    return 1e3 * min(replay_ms(graph.graph, 1) for _ in range(GLANCES)) / graph.calls


def take_turns(
    first: Callable[[], float], second: Callable[[], float], rounds: int
) -> tuple[float, float]:
    """The median of each side's readings."""
    readings = _read_in_turn(first, second, rounds)
    return median(readings[0]), median(readings[1])


def capture(calls: Calls) -> torch.cuda.CUDAGraph:
    """As `torch.cuda.graph`, without its slow sweep of memory on each entry."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        calls[0]()  # Compiles, and gives cuBLAS its workspaces for this stream.
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def replay_ms(graph: torch.cuda.CUDAGraph, count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def _read_in_turn(first: Callable[[], float], second: Callable[[], float], rounds: int) -> Readings:
    """The side that starts a round alternates."""
    readings: Readings = ([], [])
    for turn in range(rounds):
        for side in (1, 0) if turn % 2 else (0, 1):
            readings[side].append((first, second)[side]())
    return readings


def _prepare(calls: Calls) -> Graph:
    graph = _calibrate(calls)
    repeats = min(ceil(GRAPH_MS / graph.ms), MAX_CALLS // len(calls))
    return _calibrate([*calls] * repeats) if repeats > 1 else graph


def _calibrate(calls: Calls) -> Graph:
    graph = capture(calls)
    first_ms = replay_ms(graph, 1)  # Includes uploading the graph.
    return Graph(graph, len(calls), first_ms if first_ms > WINDOW_MS else replay_ms(graph, 1))


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
