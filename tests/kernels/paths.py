"""Steers a module down each of its paths and records its launches.

This is the only file of these tests that knows a module's private names.
"""

import inspect
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

PRODUCT, SLICE, SUM = "_product_kernel", "_slice_kernel", "_sum_kernel"
COPY, PLANES, WIDEN = "_copy_kernel", "_split_kernel", "_widen_kernel"

# A path is how operands are loaded, and then what becomes of the last wave of tiles: with
# "tail" it gets a narrower tile, and with "split" its K is cut into slices.
HALF_PATHS = ["pointer", "pointer split", "tma", "tma split", "copied"]
FP32_PATHS = ["pointer", "pointer split", "planes", "planes split"]

# Forced paths use this tile on this many SMs, so that a small product takes several waves.
SMALL_TILE = {"m": 64, "n": 64, "k": 32, "warps": 4, "stages": 3, "per_sm": 1, "swap": False}
FEW_SMS = 4
GROUP_TILES, NARROW_TILES = 6, 8


class Launch(NamedTuple):
    """Two launches are equal if Triton compiles one kernel for both."""

    module: str
    kernel: str
    arguments: tuple
    options: tuple

    @property
    def by_tma(self):
        return isinstance(self.arguments[0], tuple) and self.arguments[0][0] == "descriptor"


def paths_of(dtype):
    return FP32_PATHS if dtype == torch.float32 else HALF_PATHS


def inputs_for(subject, path, **options):
    """Six small tiles, cut at every edge: a whole wave and two more. TMA cannot read odd rows."""
    n, k = (77, 75) if path == "copied" else (80, 80)
    return subject.inputs(40 if subject.op.batched else 136, n, k, batch=3, **options)


def products_among(launched):
    return [launch for launch in launched if launch.kernel in (PRODUCT, SLICE)]


def runtime(module):
    """Where a module's common parts are: in the module, or with --shared beside it."""
    return getattr(module, "_rt", module)


def plans_kept(module):
    return len(runtime(module)._machine.plans)


@contextmanager
def launches(module, *, run=True):
    """Yields a list that collects the module's launches. Without `run` they do nothing."""
    machine, launched = runtime(module)._machine, []
    real = machine.launch

    def record(launch, args, device):
        launched.append(_describe(module, launch, args))
        if run:
            real(launch, args, device)

    with mock.patch.object(machine, "launch", record):
        yield launched


@contextmanager
def forced(module, path, **tile_changes):
    """Sends every product down `path`, and fails unless that path's kernels then ran."""
    loads, *last_wave = path.split()
    tma, split = loads != "pointer", "split" in last_wave
    with forced_gradients(module, path, **tile_changes) as launched:
        yield
    kernels, products = {launch.kernel for launch in launched}, products_among(launched)
    assert {launch.by_tma for launch in products} == {tma}
    assert bool(kernels & {COPY, PLANES}) == (loads in ("copied", "planes"))
    assert (SLICE in kernels) == (SUM in kernels) == split
    assert not last_wave or len(set(products)) > 1


@contextmanager
def forced_gradients(module, path, **tile_changes):
    """The same for a module whose other kernels choose for themselves. Yields the launches."""
    loads, *last_wave = path.split()
    tma, split, rt = loads != "pointer", "split" in last_wave, runtime(module)

    def choose(problem, *_, **__):
        persistent = tma and getattr(problem, "math", "half") in ("half", "tf32")
        tile = rt._Tile(**SMALL_TILE | {"tma": tma, "persistent": persistent} | tile_changes)
        tail = tile._replace(n=tile.n // 2) if "tail" in last_wave else None
        return rt._Schedule(tile, 2 if split else 1, tail)

    with pretending(module, sms=FEW_SMS), _choosing(module, choose), launches(module) as launched:
        yield launched
    assert (SLICE in {launch.kernel for launch in launched}) == split


@contextmanager
def pinned(module, tile, slices=1):
    """Runs every product with one tile of the module's own, and fails unless one ran."""

    def choose(problem, *_, **__):
        return runtime(module)._Schedule(*problem.fitted([tile]), slices)

    with _choosing(module, choose), launches(module) as launched:
        yield
    assert {launch.by_tma for launch in products_among(launched)} == {tile.tma}


@contextmanager
def pinned_groups(module, number):
    """Runs every grouped product with one tile of the module's table."""
    assert len(module._GROUP_TILES) == GROUP_TILES, "a tile would go untested"
    tiles = module._GROUP_TILES[number : number + 1]
    with _choosing(module, lambda problem, _: next(problem.schedules(tiles))):
        yield


@contextmanager
def in_registers(module, number=None, slices=1, first=True, **changes):
    """Widens a narrow weight in the K loop, with that tile of the module's or with a small one.

    Without `first`, other products may run too, as an adapter's do.
    """
    rt = runtime(module)
    small = rt._Tile(16, 64, 128, 4, 3, 1, False, False, True)._replace(**changes)
    assert len(module._NARROW_TILES) <= NARROW_TILES, "a tile would go untested"
    tile = small if number is None else module._NARROW_TILES[number % len(module._NARROW_TILES)]

    def choose(problem, _):
        return rt._Schedule(*problem.fitted([tile]), slices)

    with _choosing_narrow(module, choose) as launched:
        yield
    assert not first or launched[0].kernel == (SLICE if slices > 1 else PRODUCT)


@contextmanager
def in_memory(module, most_bytes=2**27, first=True):
    """Widens a narrow weight into scratch, that many bytes at a time. Yields the launches."""
    with (
        mock.patch.object(module, "_MOST_WIDENED", most_bytes),
        _choosing_narrow(module, lambda *problems: None) as launched,
    ):
        yield launched
    assert WIDEN in [launch.kernel for launch in launched[: 1 if first else None]]


@contextmanager
def _choosing_narrow(module, choose):
    chosen = mock.Mock(side_effect=choose)
    with (
        mock.patch.object(module, "_choose_narrow", chosen),
        mock.patch.object(runtime(module)._machine, "plans", {}),
        launches(module) as launched,
    ):
        yield launched
    assert chosen.called


@contextmanager
def poisoned(module):
    """Fills with NaN all that the module allocates and does not set."""

    def poisoning(make):
        def filled(*arguments, **options):
            made = make(*arguments, **options)
            return made.fill_(torch.nan) if made.is_floating_point() else made

        return filled

    def allocate(plan, name, *arguments):
        stand_in = real(plan, name, *arguments)
        plan.buffers[name] = poisoning(plan.buffers[name])
        return stand_in

    rt = runtime(module)
    real = rt._Plan.allocate
    with (
        mock.patch.object(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty)),
        mock.patch.object(rt._Plan, "allocate", allocate),
        mock.patch.object(rt._machine, "plans", {}),
    ):
        yield


@contextmanager
def pretending(module, **description):
    """Changes the `arch`, `sms` or `shared` that the planner sees."""
    machine = runtime(module)._machine
    real = machine.gpu
    with mock.patch.multiple(machine, gpu=lambda *x: real(*x)._replace(**description), plans={}):
        yield


@contextmanager
def planned_tiles(module):
    """Yields two sets, which collect the tiles on offer and those chosen. Nothing runs."""
    offered, chosen, real = set(), set(), runtime(module)._choose

    def choose(problem, *tiles, **options):
        offered.update(problem.fitted(tiles[0] if tiles else runtime(module)._TILES))
        schedule = real(problem, *tiles, **options)
        chosen.add(schedule.tile)
        return schedule

    with _choosing(module, choose), launches(module, run=False):
        yield offered, chosen


@contextmanager
def _choosing(module, choose):
    rt = runtime(module)
    with mock.patch.object(rt, "_choose", choose), mock.patch.object(rt._machine, "plans", {}):
        yield


def _describe(module, launch, arguments):
    kernel = launch.kernel
    # The interpreter keeps the arguments of triton.jit in `kwargs`.
    general = getattr(kernel, "kwargs", vars(kernel))["do_not_specialize"] or ()
    parameters = inspect.signature(kernel.fn).parameters.values()
    classes = tuple(
        _class_of(argument, parameter.name in general)
        if parameter.annotation is parameter.empty
        else argument
        for parameter, argument in zip(parameters, arguments, strict=True)
    )
    return Launch(module.__name__, kernel.fn.__name__, classes, tuple(launch.options.items()))


def _class_of(argument, general=False):
    """What Triton specialises a kernel on."""
    if isinstance(argument, tuple):
        return tuple(_class_of(part, general) for part in argument)
    if isinstance(argument, torch.Tensor):
        return "pointer", argument.dtype, argument.data_ptr() % 16 == 0
    if hasattr(argument, "block_shape"):
        return "descriptor", argument.base.dtype, tuple(argument.block_shape)
    if type(argument) is int:
        return argument >= 2**31, None if general else (argument == 1, argument % 16 == 0)
    return type(argument)
