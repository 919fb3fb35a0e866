"""Operands in 8 bits, and the checks of a result that is meant to be approximate."""

import pytest
import torch
from blocks import step
from paths import BYTE_TILES
from support import DEVICE, assert_within_bound

MATHS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
EACH_MATH = pytest.mark.parametrize("math", MATHS)


def _name(value):
    return value if isinstance(value, str) else "-".join(map(str, value))


def _is_for_a_short_k(math, tile):
    return tile.warps == 4 or not tile.tma or (math == "fp8" and tile.is_crowded)


# Between them these hold every tile. A K that is summed in parts is offered the second kind.
EACH_MATH_AND_TILE = pytest.mark.parametrize(
    "math, tile",
    [(math, tile) for math in MATHS for tile in BYTE_TILES if _is_for_a_short_k(math, tile)],
    ids=_name,
)
EACH_TILE_FOR_A_LONG_K = pytest.mark.parametrize(
    "tile", [tile for tile in BYTE_TILES if not tile.is_crowded], ids=_name
)
# Rounding normal values costs one product 1.2% in int8, and 3.7% in fp8.
MOST_ERROR = {"int8": 0.02, "fp8": 0.05}


def bytes_of(math, *shape):
    """Those of fp8 are small whole numbers, whose sums the tensor cores keep exactly."""
    low, high = (-128, 128) if math == "int8" else (-4, 5)
    return torch.randint(low, high, shape).float().to(MATHS[math]).to(DEVICE)


def scales_of(*shape):
    return (torch.rand(shape) + 0.5).to(DEVICE) / 16


def relative_error(x, exact):
    return ((x.double() - exact.double()).norm() / exact.double().norm()).item()


def assert_as_good_as_its_reference(module, function, by_torch, given, frozen=(), **fixed):
    """Against wide products in float64, each error is like that of `_in_torch`, which rounds.

    `fixed` go to the module as they are. Returns the errors, by name.
    """
    reference = getattr(module, f"_{function.split('_')[-1]}_in_torch", module._in_torch)
    ours, upstream = step(lambda **x: getattr(module, function)(**x, **fixed), given, None, frozen)
    rounded, _ = step(lambda **x: reference(**x, **fixed), given, upstream, frozen)
    exact, _ = step(by_torch, given, upstream, frozen, torch.float64)
    assert ours.keys() == exact.keys()
    errors = {name: relative_error(ours[name], x) for name, x in exact.items()}
    for name, x in exact.items():
        try:
            assert_within_bound(ours[name], rounded[name], x, x.abs().amax())
            assert errors[name] <= 1.5 * relative_error(rounded[name], x) + 1e-6
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
    return errors
