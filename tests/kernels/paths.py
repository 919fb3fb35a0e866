"""Steers a module down each of its paths and records its launches.

This is the only file of these tests that knows a module's private names.
"""

import inspect
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

PRODUCT, SLICE, SUM, COPY = "_product_kernel", "_slice_kernel", "_sum_kernel", "_copy_kernel"

# A path is how operands are loaded, and then what becomes of the last wave of tiles: with
# "tail" it gets a narrower tile, and with "split" its K is cut into slices.
HALF_PATHS = ["pointer", "pointer split", "tma", "tma split", "copied"]
FP32_PATHS = ["pointer", "pointer split", "planes", "planes split"]

# Forced paths use this tile on this many SMs, so that a small product takes several waves.
SMALL_TILE = {"m": 64, "n": 64, "k": 32, "warps": 4, "stages": 3, "per_sm": 1}
FEW_SMS = 4


class Launch(NamedTuple):
    """Two launches are equal if Triton compiles one kernel for both."""

    module: str
    kernel: str
    arguments: tuple
    options: tuple

    @property
    def by_tma(self):
        return self.arguments[0][0] == "descriptor"


def paths_of(dtype):
    return FP32_PATHS if dtype == torch.float32 else HALF_PATHS


def inputs_for(subject, path, **options):
    """Six small tiles, cut at every edge: a whole wave and two more. TMA cannot read odd rows."""
    n, k = (77, 75) if path == "copied" else (80, 80)
    return subject.inputs(40 if subject.op.batched else 136, n, k, batch=3, **options)


def products_among(launched):
    return [launch for launch in launched if launch.kernel in (PRODUCT, SLICE)]


def plans_kept(module):
    return len(module._PLANS)


@contextmanager
def launches(module, *, run=True):
    """Yields a list that collects the module's launches. Without `run` they do nothing."""
    launched, call = [], module._Launch.__call__

    def record(launch, *values):
        launched.append(_describe(module, launch, values))
        if run:
            call(launch, *values)

    with mock.patch.object(module._Launch, "__call__", record):
        yield launched


@contextmanager
def forced(module, path, **tile_changes):
    """Sends every product down `path`, and fails unless that path's kernels then ran."""
    loads, *last_wave = path.split()
    tma, split = loads != "pointer", "split" in last_wave

    def choose(problem, gpu):
        tile = next(tile for tile in module._tiles(problem, gpu) if tile.tma == tma)
        tile = tile._replace(**SMALL_TILE | tile_changes)
        tail = tile._replace(n=tile.n // 2) if "tail" in last_wave else tile
        return module._Schedule(tile, slices=2 if split else 1, tail=tail if last_wave else None)

    with pretending(module, sms=FEW_SMS), _choosing(module, choose), launches(module) as launched:
        yield
    kernels, products = {launch.kernel for launch in launched}, products_among(launched)
    assert {launch.by_tma for launch in products} == {tma}
    assert (COPY in kernels) == (loads in ("copied", "planes"))
    assert (SLICE in kernels) == (SUM in kernels) == split
    assert not last_wave or len(set(products)) > 1


@contextmanager
def pinned(module, tile):
    """Runs every product with one tile of the module's own, and fails unless one ran."""
    with _choosing(module, lambda *_: module._Schedule(tile)), launches(module) as launched:
        yield
    assert {launch.by_tma for launch in products_among(launched)} == {tile.tma}


@contextmanager
def pretending(module, **description):
    """Changes the `arch`, `sms` or `shared` that the planner sees."""
    real = module._gpu
    changes = {"_gpu": lambda device: real(device)._replace(**description), "_PLANS": {}}
    with mock.patch.multiple(module, **changes):
        yield


@contextmanager
def planned_tiles(module):
    """Yields two sets, which collect the tiles on offer and those chosen. Nothing runs."""
    offered, chosen, real = set(), set(), module._choose

    def choose(problem, gpu):
        offered.update(module._tiles(problem, gpu))
        chosen.add(real(problem, gpu).tile)
        return real(problem, gpu)

    with _choosing(module, choose), launches(module, run=False):
        yield offered, chosen


def _choosing(module, choose):
    return mock.patch.multiple(module, _choose=choose, _PLANS={})


def _describe(module, launch, values):
    kernel = launch.kernel
    arguments = [form and form(value) for form, value in zip(launch.forms, values, strict=False)]
    arguments += (*values[len(arguments) :], *launch.constants)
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
