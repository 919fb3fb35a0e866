"""Making a function a torch op"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch.utils.flop_counter import flop_registry as _FLOP_RULES

from kgen.runtime.launch.machine import _machine
from kgen.runtime.launch.plan import _Module
from kgen.runtime.torch_ops.gradients import _lacks, _needs_gradient
from kgen.runtime.torch_ops.sharding import (
    _PENDING_RULES,
    _sharding_rules,
    _teach_dtensor,
)


def _with_empties(function: Callable, *args: Any) -> Any:
    """An op cannot return None, so a result that was not wanted is an empty tensor."""
    results, like = function(*args), next(x for x in args if x is not None)
    if not isinstance(results, tuple):
        return results
    return tuple(like.new_empty([0] * like.dim()) if x is None else x for x in results)


class _Op:
    """An op whose tensors come first among its arguments.

    run, fake   Give its results, and their shapes alone.
    axes        Of its tensors and results, for DTensor. They are as in einsum, with
                A to C for batches. By default none has a name, and all are gathered.
    save        Keeps tensors, and other facts in ctx.facts, for backward.
    derivative  Takes the first result's gradient, which tensors need one, and all that
                was saved. Without it, a gradient through the op is an error.
    train       Takes ctx and the arguments, in place of run and save in a direct call.
    results     How many results have a gradient. Several of those come as a tuple.
    """

    def __init__(
        self, module: _Module, name: str, schema: str, *, run: Callable, fake: Callable,
        axes: str = "", save: Callable | None = None,
        derivative: Callable | None = None, flops: Callable | None = None,
        train: Callable | None = None, results: int = 1,
    ) -> None:  # fmt: skip
        self.function, self.run = module.function, run
        inputs, outputs = (side.count("Tensor") for side in schema.split("->"))
        save = save or (lambda ctx, inputs, output: None)

        def forward(ctx: Any, *args: Any) -> Any:
            output = run(*args)
            save(ctx, args, output)  # A setup_context would triple the host time.
            return output

        def backward(ctx: Any, grad: Any, *others: Any) -> tuple:
            if derivative is None:
                raise _lacks(module.function, "second")
            needs, facts = ctx.needs_input_grad, getattr(ctx, "facts", ())
            if results > 1:
                grad = grad, *others[: results - 1]
            if grad is None:
                return (None,) * len(needs)
            found = derivative(grad, needs[:inputs], *ctx.saved_tensors, *facts)
            return *found, *[None] * (len(needs) - len(found))

        # The module's name keeps copies of it apart, and its version keeps
        # torch.compile's disk cache from serving an older one.
        parts = module.function, module.version, name, module.name
        name = re.sub("[^A-Za-z0-9]", "_", "_".join(parts))
        label, padded = f"kgen::{name}", functools.partial(_with_empties, run)
        op = torch.library.custom_op(label, padded, mutates_args=(), schema=schema)
        op.register_fake(lambda *args: _with_empties(fake, *args))
        op.register_autograd(backward, setup_context=save)
        self.op = getattr(torch.ops.kgen, name).default

        base: Any = torch.autograd.Function
        methods = {"forward": train or forward, "backward": backward}
        direct: Any = type(label, (base,), methods)
        without_functorch: Any = super(base, direct)
        self.apply = without_functorch.apply
        methods = {"forward": lambda *args: op(*args), "backward": backward}
        members = {**methods, "setup_context": save, "generate_vmap_rule": True}
        self.transformed: Any = type(label, (base,), members)

        axes = axes or f"{'. ' * inputs}->{' .' * outputs}"
        _PENDING_RULES[self.op] = functools.partial(_sharding_rules, schema, axes)
        if flops:
            _FLOP_RULES[self.op.overloadpacket] = lambda *args, **_: flops(*args)

    def is_direct(self, tensors: tuple) -> bool:
        return _machine.is_direct([x for x in tensors if x is not None], cast=True)

    def __call__(self, tensors: tuple, *others: Any) -> Any:
        """A direct call skips the dispatcher, which is slower than a small product."""
        if self.is_direct(tensors):
            run = self.apply if _needs_gradient(*tensors) else self.run
            return run(*tensors, *others)
        if torch.autograd.forward_ad._current_level >= 0:  # An op's tangent would be 0.
            raise _lacks(self.function, "forward-mode")
        if _C._are_functorch_transforms_active():
            peek = _C._functorch.peek_interpreter_stack  # functionalize takes only ops.
            if torch.compiler.is_compiling() or peek().key().name != "Functionalize":
                return self.transformed.apply(*tensors, *others)
        _teach_dtensor()
        return self.op(*tensors, *others)
