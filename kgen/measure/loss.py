"""The loss and its gradients in float64, whose logits would not fit in memory whole."""

import torch
from torch import Tensor

from kgen.cases.jobs import Job
from kgen.measure.contenders import RESULT, step
from kgen.measure.inputs import Tensors
from kgen.measure.reference import reference

LOGITS_AT_ONCE = 2**27


def exact_loss(job: Job, tensors: Tensors, grad: Tensor | None) -> tuple[Tensors, Tensors]:
    """The mean loss and, given `grad`, each gradient; and then |A| @ |B| for each of them."""
    wide = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    rows, tokens = max(1, LOGITS_AT_ONCE // job.case.n), int((wide["target"] >= 0).sum())
    exact, of_input = dict[str, Tensor](), []
    for input, target in zip(wide["input"].split(rows), wide["target"].split(rows), strict=True):
        chunk = wide | {"input": input, "target": target}
        found = step(reference(job), chunk, None if grad is None else grad.double())
        for name, part in found.items():
            part *= int((target >= 0).sum()) / tokens
            if name == "input":
                of_input.append(part)
            else:
                exact[name] = exact[name].add_(part) if name in exact else part
    exact |= {"input": torch.cat(of_input)} if of_input else {}

    # A row of the logits' gradient sums to 2 at most, in size.
    x, weight = wide["input"].abs(), wide["linear_weight"].abs()
    share = 2 * (x.new_ones(()) if grad is None else grad.abs()) / tokens
    sizes = {
        RESULT: x.mean(0) @ weight.mean(0) + exact[RESULT].abs(),
        "input": share * weight.mean(0),
        "linear_weight": share * x.sum(0) / len(weight),
        "linear_bias": share * tokens / len(weight),
    }
    return exact, sizes
