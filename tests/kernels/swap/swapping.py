"""The swap.py under test, and the comparison of a swapped model with the unchanged one."""

import atexit
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from support import DEVICE, import_file

from kgen.spec.adoption import WIDE_SITES, Adoption
from kgen.vendor import adopted

USUAL = "loss", "capped_loss", "experts_silu", "gated_silu", "linear_gelu_tanh", "unaligned", "lora"
OF_BLOCKS = tuple(site for site in WIDE_SITES if site.startswith(("block", "mlp_", "rope", "norm")))
WIDE = tuple(site for site in WIDE_SITES if site not in OF_BLOCKS)
PADDED = "loss", "capped_loss", "log_probs", "capped_log_probs", "experts_silu", "norm", "block"
PADDED += "block_lora", "mlp_silu", "mlp_silu_lora", "mlp_gelu_tanh"
# Of a tensor's largest value. In fp32 only the order of the sums differs.
TOLERANCE = 2e-4


@cache
def folder_for(sites=USUAL, dtype="fp32", math=None):
    folder = Path(tempfile.mkdtemp(prefix="kgen-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    adopted.write(Adoption(dtype, sites, math=math), "m,n,k\n", folder)
    return folder


@cache
def load_swap(sites=USUAL, dtype="fp32", math=None):
    folder = folder_for(sites, dtype, math) if math else folder_for(sites, dtype)
    return import_file(folder / "swap.py", f"swap_{folder.name[-8:]}").swap


def swap(model, sites=USUAL, dtype="fp32", min_rows=0, **options):
    return load_swap(sites, dtype)(model, min_rows=min_rows, **options)


def batch(rows=2, length=12):
    """Some labels are masked, as a prompt's are."""
    tokens = torch.randint(3, 90, (rows, length), generator=torch.Generator().manual_seed(1))
    labels = tokens.clone()
    labels[0, :3] = -100
    return {"input_ids": tokens.to(DEVICE), "labels": labels.to(DEVICE)}


def padded(*masks, prompt=0):
    """Each mask is a string of 0 and 1. So many of each sequence's tokens have no label."""
    mask = torch.tensor([[int(x) for x in row] for row in masks], device=DEVICE)
    tokens = batch(*mask.shape)["input_ids"]
    labels = tokens.masked_fill((mask == 0) | (mask.cumsum(1) <= prompt), -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def gradients(model):
    return {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}


def step(model, autocast=False, **inputs):
    """A training step's loss and gradients. Dropout draws the same masks on each."""
    model.zero_grad()
    torch.manual_seed(2)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = model(**batch() | inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def results(model):
    """A training step's, and the logits in evaluation."""
    found = step(model.train(), use_cache=False)
    torch.manual_seed(2)
    with torch.no_grad():
        found["logits"] = model.eval()(input_ids=batch()["input_ids"], use_cache=False).logits
    model.train()
    return found


def assert_same(actual, expected, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys()
    # A gradient that is zero in theory, such as a key's bias has, is all rounding.
    noise = 1e-3 * max(x.abs().max().item() for x in expected.values() if x.numel())
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
        if wanted.numel():
            error, size = (actual[name] - wanted).abs().max().item(), wanted.abs().max().item()
            assert error <= tolerance * max(size, noise), f"{name} is off by {error} in {size}"


def assert_as_accurate(ours, theirs, exact):
    """In half precision the two round in different places, so fp32 is the judge."""
    assert {name: x.dtype for name, x in ours.items()} == {n: x.dtype for n, x in theirs.items()}
    torch.testing.assert_close(ours["loss"], exact["loss"], rtol=2**-8, atol=0)
    for name in exact.keys() - {"loss"}:
        errors = [(side[name] - exact[name]).norm().item() for side in (ours, theirs)]
        assert errors[0] <= 2 * errors[1], f"{name} is off by {errors[0]}, for {errors[1]}"


def round_like(wide, swapped):
    """Gives `wide` the weights that the swapped model's quantised layers stand for."""
    for name, layer in swapped.named_modules():
        if hasattr(layer, "weight_scale"):
            state = layer.state_dict()
            stored = state.get("weight_packed", state.get("weight"))
            weight = sys.modules[type(layer).__module__]._dequantize(stored, layer.weight_scale)
            target = wide.get_submodule(name)
            target.weight.data.copy_(weight if isinstance(target, torch.nn.Linear) else weight.T)
    return wide


def assert_every_kind_ran(report):
    assert report.swapped
    assert set(report.swapped.values()) <= set(report.fused), report
