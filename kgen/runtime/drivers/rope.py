"""RoPE alone, for an attention that qkv cannot serve"""

from typing import Any

import torch
import triton
from torch import Tensor

from kgen.runtime.drivers.attention import (
    _check_tables,
    _head_constants,
    _refuse_trained_tables,
    _table_views,
)
from kgen.runtime.kernels.heads import _rope_kernel
from kgen.runtime.launch.plan import _Module, _Plan
from kgen.runtime.launch.running import _run_plan
from kgen.runtime.planner.problems import _rounded
from kgen.runtime.torch_ops.checks import _FLOATS, _expect
from kgen.runtime.torch_ops.op import _Op


class _RopeOp:
    """Its gradient is the same op, which then turns `back`."""

    def __init__(self, module: _Module, function: str) -> None:
        self.module, self.function = module, function
        given = "Tensor q, Tensor k, Tensor cos, Tensor sin, bool pairs, bool back"
        self.op = _Op(
            module, "rope", f"({given}) -> (Tensor, Tensor)",
            run=self.run, fake=self.fake, save=self.save,
            derivative=self.differentiate, results=2,
        )  # fmt: skip

    def __call__(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
    ) -> tuple[Tensor, Tensor]:
        _refuse_trained_tables(self.function, cos, sin)
        return self.op((q, k, cos, sin), bool(interleaved), False)

    def check(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
        for name, x in {"q": q, "k": k}.items():
            _expect(f"{self.function}: {name}", x, _FLOATS, q.device)
        if q.dim() != 4 or (k.shape[:1], k.shape[2:]) != (q.shape[:1], q.shape[2:]):
            wanted = "q and k must be (B, heads, S, head_dim), with any heads"
            got = f"got {tuple(q.shape)} and {tuple(k.shape)}"
            raise RuntimeError(f"{self.function}: {wanted}, {got}")
        _check_tables(self.function, q, q.shape[2], q.shape[3], cos, sin)

    def fake(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *_: bool) -> tuple:
        self.check(q, k, cos, sin)
        return torch.empty_like(q), torch.empty_like(k)

    def run(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: bool
    ) -> Any:
        q_out, k_out = results = torch.empty_like(q), torch.empty_like(k)
        tensors = {
            "q": q,
            "k": k,
            "q_out": q_out,
            "k_out": k_out,
            "cos": cos,
            "sin": sin,
        }
        _run_plan(self.plan, tensors, options, {})
        return results

    def plan(self, *arguments: Any) -> _Plan:
        *heads, cos, sin, interleaved, back = arguments
        q, k = heads[:2]
        self.check(q, k, cos, sin)
        batch, _, length, size = q.shape
        named: dict[str, Any] = {
            "tokens": batch * length,
            "length": length,
            "BACK": back,
        }
        for name, x in zip(("q", "k", "q_out", "k_out"), heads, strict=True):
            named[name] = x.transpose(1, 2)
        named["Q"] = triton.next_power_of_2(max(q.shape[1], 1))
        named["KV"] = triton.next_power_of_2(max(k.shape[1], 1))
        named["HEAD"] = _head_constants(size, cos, interleaved)
        named |= _table_views(cos, sin, batch)
        plan = _Plan(self.module, q.device)
        plan.launch(_rope_kernel, _rounded(batch * length), {}, **named)
        return plan

    def save(self, ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.save_for_backward(*inputs[2:4])
        ctx.facts = inputs[4:]

    def differentiate(
        self, grads: tuple, needs: tuple, cos: Tensor, sin: Tensor, interleaved: bool,
        back: bool,
    ) -> tuple:  # fmt: skip
        return self.op((*grads, cos, sin), interleaved, not back)
