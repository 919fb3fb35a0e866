"""What a module does with its table."""

import os
import subprocess
import sys
from dataclasses import astuple, replace
from unittest import mock

import paths
import pytest
import torch

from kgen.codegen import tuned_table
from kgen.measure.contenders import load_module
from kgen.runtime.planner.cards import _Gpu
from kgen.runtime.planner.problems import _Problem
from kgen.runtime.planner.tuned import _Tuned, _tuned_schedule
from kgen.spec.flags import parse_command
from kgen.spec.tuning import BY_TORCH, Entry, Product, Schedule, Tile
from kgen.vendor import files

WIDE = Tile(32, 64, 32, 4, 3, 1, True, True)
NARROW = replace(WIDE, n=32)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def entry(schedule, rows=range(65, 257), **changes):
    product = Product("sm_90", 4, "half", "NN", True, 2, False, 0, 64, 256, rows[-1])
    return Entry(replace(product, **changes), rows, schedule)


def write(folder, command, *entries):
    spec = replace(parse_command(command), tuning=entries)
    files.emit(spec, folder)
    return files.paths_of(spec, folder)


@pytest.fixture(scope="module")
def choose():
    """The schedule that a tuned module picks, or None where that is the cost model's."""
    entries = (
        entry(Schedule(WIDE, slices=4), range(17, 257)),
        entry(Schedule(WIDE, tail=NARROW), layout="NT", n=50),
        entry(Schedule(Tile(256, 256, 64, 8, 16, 1, True, False)), layout="TN"),
        entry(Schedule(WIDE), math="tf32"),
    )
    table = [_Tuned(**tuned_table.row(each)) for each in entries]

    def call(m, gpu=("sm_90", 4, 232448), layout="NN", **changes):
        problem = _Problem(_Gpu(*gpu), 1, m, 64, 256, (False, False), True, 2, False)
        return _tuned_schedule(table, problem._replace(**changes), layout)

    return call


@pytest.mark.parametrize(
    "other",
    [
        {"m": 16},
        {"m": 272},
        {"n": 80},
        {"k": 0},
        {"layout": "TT"},
        {"math": "planes"},
        {"epilogue_bytes": 4},
        {"aligned": False},
        {"gpu": ("sm_90", 5, 232448)},
        {"gpu": ("sm_100", 4, 232448)},
    ],
    ids=str,
)
def test_an_entry_serves_only_its_own_kind_of_product(choose, other):
    assert choose(m=256).tile == astuple(WIDE)
    assert choose(**{"m": 256} | other) is None


def test_slices_never_exceed_one_wave(choose):
    assert [choose(m).slices for m in (32, 64, 96, 128, 160)] == [4, 2, 1, 1, 4]


def test_a_tail_needs_a_whole_wave_and_a_rest(choose):
    tails = [choose(m, layout="NT").tail for m in (96, 128, 160)]
    assert tails == [None, None, astuple(NARROW)]


def test_a_tile_keeps_its_k_and_is_fitted_to_shared_memory(choose):
    assert choose(256, math="tf32").tile.k == WIDE.k
    assert choose(256, layout="TN").tile.stages == 3
    assert choose(256, ("sm_90", 4, 101376), layout="TN") is None


def routed(folder, command, **changes):
    """A module that leaves (32, 32) @ (32, 32) to torch, whatever else the call holds."""
    kinds = [(staged, loads) for staged in (2, 4, 6, 8) for loads in (False, "add" in command)]
    entries = {
        entry(BY_TORCH, range(17, 33), n=32, k=32, layout=layout, staged=s, loads=x, **changes)
        for s, x in kinds
        for layout in ("NN", "NT", "TN")
    }
    module = load_module(write(folder, command, *entries)[0])
    paths.pretend_for_good(module, ("sm_90", 4, 232448))
    return module


def whole_numbers(*shape):
    """Their products are exact, so any order of summation gives the same bits."""
    return torch.randint(-2, 3, shape, device=DEVICE).bfloat16()


@pytest.mark.slow
@pytest.mark.parametrize(("op", "batch"), [("addmm", ()), ("baddbmm", (2,))])
def test_a_routed_shape_keeps_torchs_semantics(tmp_path, op, batch):
    module = routed(tmp_path, op, batch=sum(batch))
    ours, theirs = getattr(module, op), getattr(torch, op)
    a, b, full = (whole_numbers(*batch, 32, 32) for _ in range(3))
    with paths.launches(module, run=False) as launched:
        for bias in (full, whole_numbers(32), whole_numbers(32, 1)):
            expected = theirs(bias, a, b, beta=2, alpha=-0.5)
            assert torch.equal(ours(bias, a, b, beta=2, alpha=-0.5), expected)
        assert torch.equal(ours(full * torch.nan, a, b, beta=0), a @ b)
        out = full.clone()
        assert ours(out, a, b, out=out) is out and torch.equal(out, full + a @ b)
        leaves = [x.requires_grad_() for x in (full, a, b)]
        grads = [torch.autograd.grad(f(*leaves, alpha=2), leaves, a) for f in (ours, theirs)]
        assert all(map(torch.equal, *grads))
        assert not launched
        ours(full, a, b, torch.float32)  # Not torch's to give everywhere.
        assert len(paths.products_among(launched)) == 1


def test_a_routed_shape_takes_a_float32_bias(tmp_path):
    module = routed(tmp_path, "addmm")
    a, b, bias = whole_numbers(32, 32), whole_numbers(32, 32), whole_numbers(32)
    with paths.launches(module, run=False) as launched:
        assert torch.equal(module.addmm(bias.float(), a, b, beta=0), a @ b) and not launched
        module.addmm(bias.float(), a, b)  # torch would refuse it.
        assert len(paths.products_among(launched)) == 1


def test_a_routed_linear_takes_a_bias_or_none_under_autocast(tmp_path):
    module = routed(tmp_path, "linear --no-backward")
    x, weight, bias = (whole_numbers(*shape).float() for shape in ((2, 16, 32), (32, 32), (32,)))
    with torch.autocast(DEVICE, torch.bfloat16), mock.patch.object(module._machine, "launch", None):
        for args in ((x, weight), (x, weight, bias)):
            assert torch.equal(module.linear(*args), torch.nn.functional.linear(*args))


def test_only_a_module_with_such_an_entry_has_a_table_or_calls_torch(tmp_path):
    plain = write(tmp_path / "plain", "mm --no-backward")[0].read_text()
    tuned = write(tmp_path / "tuned", "mm --no-backward", entry(Schedule(WIDE)))[0].read_text()
    assert "_TUNED" not in plain and "_Tuned" not in plain
    assert "_TUNED" in tuned and "by_torch" not in tuned
    assert tuned.count("torch.mm(") == plain.count("torch.mm(")


@pytest.mark.slow
def test_the_shim_compiles_the_tuned_tile_with_no_gpu(tmp_path):
    h100 = {"sms": 132, "staged": 4, "k": 64}
    tile = Tile(16, 32, 16, 2, 2, 1, False, False)  # No planner would pick this one.
    entries = entry(Schedule(tile), range(1, 17), **h100), entry(BY_TORCH, range(17, 33), **h100)
    _, shim = write(tmp_path, "mm --no-backward", *entries)
    cache = tmp_path / "cache"
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, shim, "--gpu", "h100", "--shape", "16-32,64,64"]
    subprocess.run(command, env=env | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    (kernel,) = cache.glob("*/_product_kernel.ttir")
    assert "tensor<16x16xbf16> * tensor<16x32xbf16>" in kernel.read_text()
