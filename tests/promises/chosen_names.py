"""Emits a module under names that a user chose, and holds it to torch's values and gradients."""

import itertools
import shlex

import torch
import torch.nn.functional as F
from as_a_user import DEVICE, kgen, load

M, N, K = 3, 5, 4
INPUT_SHAPES = {"row": (M, 1), "column": (N,), "full": (M, N), "scalar": None}

# Each op's flags, the shapes of its arguments, and its meaning.
OPS = {
    "linear": ("--dtype any", [(M, K), (N, K), (N,)], F.linear),
    "addmm": ("--dtype any", [(M, N), (M, K), (K, N)], torch.addmm),
    "swiglu": (
        "--dtype fp32",
        [(M, K), (N, K), (N, K)],
        lambda x, g, u: F.silu(x @ g.T) * (x @ u.T),
    ),
    "pointwise": ("--dtype fp32", [(M, N)], lambda x: x),
}


def fault_of_name(op, name, folder):
    """What goes wrong with `--name NAME`, or None. Two of the ops get an epilogue."""
    inputs = {"extra_input": "full"} if op in ("linear", "pointwise") else {}
    return _fault(op, name, inputs, folder)


def fault_of_inputs(op, names, folder):
    """What goes wrong with an `--input` for each name, or None."""
    return _fault(op, "my_fused_op", dict(zip(names, itertools.cycle(INPUT_SHAPES))), folder)


def _fault(op, name, forms, folder):
    flags, shapes, meaning = OPS[op]
    words = ["emit", op, *shlex.split(flags), "--name", name, "-o", folder]
    if forms:
        terms = [f"x * {input} * {i}" for i, input in enumerate(forms, 2)]
        words += ["--epilogue", " + ".join(terms)]
        words += [f"--input={input}:{form}" for input, form in forms.items()]
    result = kgen(*words)
    if result.exit_code:
        return result.output

    torch.manual_seed(0)
    args = [_tensor(shape) for shape in shapes]
    inputs = {x: _tensor(INPUT_SHAPES[f]) if INPUT_SHAPES[f] else 0.5 for x, f in forms.items()}
    leaves = [x for x in (*args, *inputs.values()) if torch.is_tensor(x)]
    expected = meaning(*args)
    if inputs:
        expected = sum(expected * value * i for i, value in enumerate(inputs.values(), 2))
    try:  # A name that hides one of the module's own shows only in a call.
        actual = getattr(load(folder / f"{name}.py"), name)(*args, **inputs)
        ours, torchs = ([y, *torch.autograd.grad(y.sum(), leaves)] for y in (actual, expected))
        torch.testing.assert_close(ours, torchs, atol=1e-3, rtol=1e-3)
    except Exception as error:
        return repr(error)
    return None


def _tensor(shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)
