"""A checkpointing policy can name a module's products, and so save them."""

from functools import partial

import pytest
import torch
from catalogue import BADDBMM, CAPPED, EVERY, LINEAR, LINEAR_GELU, MM, ROW, SWIGLU
from paths import launches
from subject import Subject, gradients
from support import randn, slow
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)


class KgenOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "kgen":
            self.seen.add(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("command", EVERY)
def test_product_ops_holds_every_op_of_a_products_forward_pass(command):
    subject = Subject(command)
    with launches(subject.module, run=False), KgenOps() as ops:
        for training in False, subject.spec.backward:
            subject(**subject.inputs(requires_grad=training))
    assert ops.seen
    if subject.op.product:
        named = subject.module.PRODUCT_OPS
        assert type(named) is tuple
        assert ops.seen <= set(named)
        assert {(isinstance(op, torch._ops.OpOverload), op.namespace) for op in named} == {
            (True, "kgen")
        }
    else:
        assert not hasattr(subject.module, "PRODUCT_OPS")


def launches_in_backward(subject, saves):
    """`saves` says whether to save an op's result. With None there is no checkpoint."""

    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    def block(**inputs):
        return subject(**inputs).square()  # Its gradient reads the result.

    inputs = subject.inputs(requires_grad=True)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    if saves is None:
        result = block(**inputs)
    else:
        result = checkpoint(block, **inputs, use_reentrant=False, context_fn=contexts)
    upstream = randn(*result.shape).to(result.dtype)
    with launches(subject.module) as launched:
        found = gradients(result, upstream, inputs)
    subject.check_gradients(found, upstream * (2 * subject(**inputs).detach()), **inputs)
    return len(launched)


@pytest.mark.parametrize("command", [LINEAR_GELU, *slow(MM, ROW, BADDBMM, CAPPED, SWIGLU)])
def test_saved_products_are_not_computed_again(command):
    subject = Subject(command)
    saving = launches_in_backward(subject, lambda op: op in subject.module.PRODUCT_OPS)
    assert saving == launches_in_backward(subject, None)


@pytest.mark.slow
def test_policy_may_go_by_the_namespace():
    subject = Subject(LINEAR)
    saving = launches_in_backward(subject, lambda op: op.namespace == "kgen")
    assert saving == launches_in_backward(subject, None)
    assert saving < launches_in_backward(subject, lambda op: False)
