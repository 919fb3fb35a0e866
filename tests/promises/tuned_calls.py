"""Makes a call of calls.tsv, and says which of its products the stored tuning serves."""

import re

import torch
from as_a_user import DEVICE
from steering import products_of

# Architecture, SMs and bytes of shared memory.
GPUS = {
    "h100": ("sm_90", 132, 232448),
    "h100-pcie": ("sm_90", 114, 232448),
    "sm_100-with-132-sms": ("sm_100", 132, 232448),
    "a100": ("sm_80", 108, 166912),
    "l4": ("sm_89", 58, 101376),
    "mi300x": ("gfx942", 304, 65536),
}


def _tensors(dtype):
    def make(*shape, grad=False):
        return torch.empty(shape, dtype=dtype, device=DEVICE, requires_grad=grad)

    return make


def _indices(dtype):
    return lambda *shape: torch.zeros(shape, dtype=dtype, device=DEVICE)


def _backward(result):
    result.backward(torch.empty_like(result))


def _tf32(call):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        call()
    finally:
        matmul.fp32_precision = before


def _autocast(call):
    with torch.autocast(DEVICE, torch.bfloat16):
        call()


# What a call may use, beside the module's public names.
VOCABULARY = {
    "torch": torch,
    "bf16": _tensors(torch.bfloat16),
    "fp16": _tensors(torch.float16),
    "fp32": _tensors(torch.float32),
    "int32": _indices(torch.int32),
    "int64": _indices(torch.int64),
    "backward": _backward,
    "tf32": _tf32,
    "autocast": _autocast,
}


def tiles_in(tuned_lines):
    """The m, n, k and warps of each tile and tail. No planner would pair them so."""
    found = re.findall(r"(?:tile|tail)=(\d+)x(\d+)x(\d+) \w*warps=(\d+)", "\n".join(tuned_lines))
    return {tuple(map(int, numbers)) for numbers in found}


def served(module, tuned_lines, gpu, call):
    """A product on any other tile is "planner", since a later planner may choose otherwise."""
    names = VOCABULARY | {name: getattr(module, name) for name in module.__all__}
    arch, sms, shared = GPUS[gpu]
    products = products_of(module, lambda: eval(call, names), arch=arch, sms=sms, shared=shared)
    tiles = tiles_in(tuned_lines)
    return "; ".join(sorted(_describe(product, tiles) for product in products))


def _describe(product, stored_tiles):
    if product == "torch":
        return "torch"
    if tuple(product["tile"][:4]) not in stored_tiles:
        return "planner"
    tail = f" tail {_describe_tile(*product['tail'])}" if product["tail"] else ""
    return f"{_describe_tile(*product['tile'])} slices={product['slices']}{tail}"


def _describe_tile(m, n, k, warps, stages, tma, persistent):
    return f"{m}x{n}x{k} {warps=} {stages=}" + " tma" * tma + " persistent" * persistent
