"""Steers a module down each of its paths and records its launches.

It does so through kgen/runtime/tools.py.
"""

import inspect
import re
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from kgen.runtime import tools
from kgen.runtime.planner.problems import _Schedule
from kgen.runtime.planner.tiles import _BYTE_TILES, _GROUP_TILES, _TILES, _Tile

# What a kernel does, whichever product it belongs to. Any other kernel goes by its name.
PRODUCT, SLICE, SUM, GROUPED = "product", "slice", "sum", "grouped"
COPY, PLANES, WIDEN = "copy", "planes", "widen"
_ROLES = {
    r"_(product|gate|up)_kernel": PRODUCT,
    r"_\w+_slice_kernel": SLICE,
    r"_\w+_sum_kernel": SUM,
    r"_copy_\w*kernel": COPY,
    r"_split_\w*kernel": PLANES,
    r"_widen_\w+": WIDEN,
}

# A path is how operands are loaded, and then what becomes of the last wave of tiles: with
# "tail" it gets a narrower tile, and with "split" its K is cut into slices.
HALF_PATHS = ["pointer", "pointer split", "tma", "tma split", "copied"]
FP32_PATHS = ["pointer", "pointer split", "planes", "planes split"]

# Forced paths use this tile on this many SMs, so that a small product takes several waves.
SMALL_TILE = _Tile(64, 64, 32, 4, 3, per_sm=1, tma=False, persistent=False, transposed=False)
FEW_SMS = 4
TILES, GROUP_TILES, BYTE_TILES, QUANTISED_TILES = _TILES, _GROUP_TILES, _BYTE_TILES, 9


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


def plans_kept(module):
    return len(tools._machine_of(module).plans)


@contextmanager
def launches(module, *, run=True):
    """Yields a list that collects the module's launches. Without `run` they do nothing."""
    launched = []
    with tools._recording(module, lambda *x: launched.append(_describe(module, *x)), run=run):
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
    tma, split = loads != "pointer", "split" in last_wave

    def choose(product):
        persistent = tma and product.problem.math in ("half", "tf32")
        tile = SMALL_TILE._replace(tma=tma, persistent=persistent)._replace(**tile_changes)
        tail = tile._replace(n=tile.n // 2) if "tail" in last_wave else None
        return _Schedule(tile, 2 if split else 1, tail)

    with pretending(module, sms=FEW_SMS), _choosing(module, choose), launches(module) as launched:
        yield launched
    assert (SLICE in {launch.kernel for launch in launched}) == split


@contextmanager
def pinned(module, tile, slices=1):
    """Runs every product with one tile of the module's own, and fails unless one ran."""

    def choose(product):
        return _Schedule(*product.problem.fitted([tile]), slices)

    with _choosing(module, choose), launches(module) as launched:
        yield
    assert {launch.by_tma for launch in products_among(launched)} == {tile.tma}


@contextmanager
def pinned_groups(module, tile):
    """Runs every grouped product with one tile."""
    with _choosing(module, lambda product: next(product.problem.schedules([tile]))):
        yield


def stack_tiles():
    """Those that a product of stacked weights may get."""
    return [tile for tile in _TILES if (tile.m * tile.n).bit_count() == 1]


@contextmanager
def pinned_stacks(module, tile):
    """Runs each product of stacked weights with this tile, if its weights' heights allow."""
    taken = []

    def choose(product, planned):
        is_stack = type(product.problem).__name__ == "_StackProblem"
        fitted = [*product.problem.fitted([tile])] if is_stack and tile in product.tiles else []
        taken.extend(fitted)
        return _Schedule(*fitted) if fitted else planned

    with tools._choosing(module, choose):
        yield
    assert taken


@contextmanager
def pinned_bytes(module, tile):
    """Runs each 8-bit product with this tile, if it is on offer there. One at least must be."""
    taken = []

    def choose(product, planned):
        is_offered = product.problem.itemsize == 1 and tile in product.tiles
        fitted = [*product.problem.fitted([tile])] if is_offered else []
        taken.extend(fitted)
        return _Schedule(*fitted) if fitted else planned

    with pretending(module, sms=FEW_SMS), tools._choosing(module, choose):
        yield
    assert taken


@contextmanager
def in_registers(module, number=None, slices=1, first=True, **changes):
    """Widens a quantised weight in the K loop, with that tile of its kind's or with a small one.

    Without `first`, other products may run too, as an adapter's do.
    """
    small = _Tile(16, 64, 128, 4, 3, 1, False, False, True)._replace(**changes)

    def choose(product):
        assert len(product.tiles) <= QUANTISED_TILES, "a tile would go untested"
        tile = small if number is None else product.tiles[number % len(product.tiles)]
        return _Schedule(*product.problem.fitted([tile]), slices)

    with _choosing_quantised(module, choose) as launched:
        yield
    assert not first or launched[0].kernel == (SLICE if slices > 1 else PRODUCT)


@contextmanager
def in_memory(module, most_bytes=2**27, first=True):
    """Widens a quantised weight into scratch, that many bytes at a time. Yields the launches."""
    with (
        tools._replaced(module, most_widened=most_bytes),
        _choosing_quantised(module, lambda product: None) as launched,
    ):
        yield launched
    assert WIDEN in [launch.kernel for launch in launched[: 1 if first else None]]


@contextmanager
def poisoned(module):
    """Fills with NaN all that the module allocates and does not set."""

    def poisoning(make):
        def filled(*arguments, **options):
            made = make(*arguments, **options)
            return made.fill_(torch.nan) if made.is_floating_point() else made

        return filled

    real = tools._machine_of(module).allocator
    with (
        mock.patch.object(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty)),
        tools._planning_afresh(module, allocator=lambda device: poisoning(real(device))),
    ):
        yield


@contextmanager
def pretending(module, **description):
    """Changes the `arch`, `sms` or `shared` that the planner sees."""
    real = tools._machine_of(module).gpu
    with tools._planning_afresh(module, gpu=lambda *x: real(*x)._replace(**description)):
        yield


def pretend_for_good(module, gpu):
    """For a module that no other test has."""
    tools._pretending(module, gpu).start()


@contextmanager
def schedules_chosen(module):
    """Yields a list that collects each product's schedule."""
    chosen = []

    def note(product, planned):
        chosen.append(planned)
        return planned

    with tools._choosing(module, note):
        yield chosen


@contextmanager
def planned_tiles(module):
    """Yields two sets, which collect the tiles on offer and those chosen. Nothing runs."""
    offered, chosen = set(), set()

    def note(product, planned):
        offered.update(product.problem.fitted(product.tiles))
        chosen.add(planned.tile)
        return planned

    with tools._choosing(module, note), launches(module, run=False):
        yield offered, chosen


def _is_quantised(product):
    return hasattr(product.problem, "weight_bytes")


def _choosing(module, choose):
    """For each product that takes any of the usual tiles."""

    def steer(product, planned):
        is_usual = product.is_tunable and not _is_quantised(product)
        return choose(product) if is_usual else planned

    return tools._choosing(module, steer)


@contextmanager
def _choosing_quantised(module, choose):
    chosen = mock.Mock(side_effect=choose)

    def steer(product, planned):
        return chosen(product) if _is_quantised(product) else planned

    with tools._choosing(module, steer), launches(module) as launched:
        yield launched
    assert chosen.called


def _role_of(kernel):
    name = kernel.fn.__name__
    if {"table", "TILE"} <= set(kernel.arg_names):
        return GROUPED
    return next((role for pattern, role in _ROLES.items() if re.fullmatch(pattern, name)), name)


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
    return Launch(module.__name__, _role_of(kernel), classes, tuple(launch.options.items()))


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
