"""Compares the step of the second run with that of the first."""

import math
from typing import NamedTuple

from kgen.adopt.script.records import Step

# The most that a loss, all gradients together and any one of them may be off. Each run rounds in
# its own places through every layer, and float32 may be TF32.
LIMITS = {"bf16": (0.01, 0.1, 0.3), "fp16": (0.01, 0.1, 0.3), "fp32": (0.001, 0.02, 0.1)}
SMALL = 0.01  # A gradient under this share of them all may be nothing but rounding.


class Check(NamedTuple):
    lines: list[str]
    has_failed: bool = False


def compare(theirs: Step, ours: Step, dtype: str) -> Check:
    if theirs.start != ours.start:
        why = "the script's weights or data differ from run to run. Give it a seed"
        return Check([f"No step was checked, since {why}."])
    if not theirs.tensors:
        return Check(["No step was checked, since the script ran no backward pass."])
    if theirs.tensors.keys() != ours.tensors.keys():
        name = min(theirs.tensors.keys() ^ ours.tensors.keys())
        return Check([f"One step: only one of the two runs has a gradient for {name}."], True)

    sizes, errors = {}, {}
    for name, (wanted, count) in theirs.tensors.items():
        found, weight = ours.tensors[name][0], math.sqrt(count / max(len(wanted), 1))
        sizes[name] = wanted.norm().item() * weight
        is_alike = found.shape == wanted.shape
        errors[name] = (found - wanted).norm().item() * weight if is_alike else math.inf
    whole = math.hypot(*sizes.values())
    if not 0 < whole < math.inf:
        return Check(["No step was checked, since the unchanged run gave zeros, inf or NaN."])

    of_loss, of_all, of_one = LIMITS[dtype]
    error = math.hypot(*errors.values()) / whole
    shares = {name: errors[name] / max(size, SMALL * whole) for name, size in sizes.items()}
    worst = max(shares, key=lambda name: shares[name])
    agrees = error <= of_all and shares[worst] <= of_one
    if not theirs.has_backward:
        lines = [f"One call, with no backward pass: the results are {_within(error)}."]
        return Check(lines, not agrees)

    line = f"the gradients are {_within(error)}."
    if theirs.loss is not None and ours.loss is not None:
        agrees = agrees and math.isclose(ours.loss, theirs.loss, rel_tol=of_loss, abs_tol=1e-6)
        line = f"the loss is {ours.loss:.4f} for {theirs.loss:.4f}, and {line}"
    lines = [f"One step: {line}"]
    if not agrees:
        lines.append(f"The worst is that of {worst}, which is {_within(shares[worst])}.")
    if zeros := sum(size == 0 for size in sizes.values()):
        lines.append(f"{zeros} of the {len(sizes)} gradients are zero, and so show little.")
    return Check(lines, not agrees)


def _within(error: float) -> str:
    return f"within {max(error, 0.0001):.2%}" if math.isfinite(error) else "not finite"
