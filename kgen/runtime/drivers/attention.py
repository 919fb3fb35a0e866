"""All round an attention: q, k and v before it, and the projection after it"""

import collections
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kgen.runtime.drivers.block_checks import _as_the_op_takes, _Checks
from kgen.runtime.drivers.block_op import (
    _before_last_norm,
    _BlockOp,
    _BlockOptions,
    _first_layers_gradients,
    _last_layer,
    _NormOptions,
)
from kgen.runtime.drivers.linears import _LinearGradients, _Linears
from kgen.runtime.kernels.heads import _heads_gradient_kernel, _heads_kernel
from kgen.runtime.launch.arguments import _Argument
from kgen.runtime.planner.problems import _rounded
from kgen.runtime.torch_ops.checks import _FLOATS, _expect, _expect_shape
from kgen.runtime.torch_ops.gradients import _needs_gradient

_HeadConstants = collections.namedtuple(
    "_HeadConstants", "size rotated interleaved half rest"
)


def _head_constants(size: int, cos: Any, interleaved: bool) -> Any:
    rotated = size // 2 * 2 if cos is None else cos.shape[2]
    widths = [triton.next_power_of_2(max(x, 1)) for x in (rotated // 2, size - rotated)]
    return _HeadConstants._make(
        map(tl.constexpr, (size, rotated, interleaved, *widths))
    )


def _table_views(cos: Any, sin: Any, batch: int) -> dict[str, Any]:
    """As tensors of (B, S, heads, size) with one head."""
    if cos is None:
        return {"cos": None, "sin": None}
    tables = {"cos": cos, "sin": sin}
    return {name: x.expand(batch, -1, -1)[:, :, None] for name, x in tables.items()}


def _head_arguments(
    heads: Sequence, tensors: Sequence, layers: _Linears, interleaved: bool
) -> dict:
    """What both kernels take. `heads` are q, k and v, as (B, heads, S, size)."""
    (q, k, v), (q_weight, k_weight, cos, sin) = heads, tensors
    batch, count, length, size = q.shape
    named: dict[str, Any] = {"tokens": batch * length, "length": length}
    named["HEAD"] = _head_constants(size, cos, interleaved)
    for name, x in {"q": q, "k": k, "v": v}.items():
        named[name] = x.transpose(1, 2)
    named |= _table_views(cos, sin, batch)
    for name, x in {"q_weight": q_weight, "k_weight": k_weight}.items():
        named[name] = None if x is None else x[None]
    named |= {"eps": _Argument("eps"), "offset": _Argument("offset")}
    named |= {"k_start": layers.starts[1], "v_start": layers.starts[2]}
    named["Q"], named["KV"] = map(triton.next_power_of_2, (count, k.shape[1]))
    return named


class _QkvOp(_BlockOp):
    """Its own tensors are the input, its norm's two, those of q and k, cos and sin."""

    name, own_tensors, groups, results, kept = "qkv", 7, (3,), 4, 2
    prefixes = "q_", "k_", "v_"

    def __call__(
        self, is_direct: bool, input: Tensor, layers: tuple, norm: tuple,
        head_norms: tuple, tables: tuple, head_dim: int, interleaved: bool,
        norm_options: _NormOptions,
    ) -> tuple:  # fmt: skip
        """Gives q, k, v and the input."""
        if type(head_dim) is not int:
            raise RuntimeError(
                f"{self.function}: head_dim must be an int, got {head_dim!r}"
            )
        _refuse_trained_tables(self.function, *tables)
        cast, of_layers, scalings = _as_the_op_takes(
            self.function, input, norm[0] is not None, layers
        )
        tensors = cast, *norm, *head_norms, *tables, *of_layers
        keep = self.keeps(tensors)
        passes = keep and _can_pass_on(input, cast, is_direct)
        results = self.call(
            is_direct, tensors, scalings, norm_options, keep, adds_input=passes,
            head_dim=head_dim, interleaved=bool(interleaved),
        )  # fmt: skip
        return results[:4] if passes else (*results[:3], input)

    def check(self, tensors: Sequence, layers: list, options: _BlockOptions) -> None:
        input, (q, k, v), size = tensors[0], layers, options.head_dim
        checks = _Checks(self.own.module, self.function, input, "q_weight", q.weight)
        kv_shape = k.weight.shape[:1] + input.shape[-1:]
        checks.layer("q_", q, q.weight.shape)
        checks.layer("k_", k, kv_shape)
        checks.layer("v_", v, kv_shape)
        _check_heads(self.function, input, size, (q.weight, k.weight), *tensors[5:7])
        checks.normed_input(*tensors[1:3])
        checks.tensor("q_norm_weight", tensors[3], (size,))
        checks.tensor("k_norm_weight", tensors[4], (size,))

    def forward(
        self, tensors: Sequence, linears: list, options: _BlockOptions
    ) -> tuple:
        (layers,), input, size = linears, tensors[0], options.head_dim
        stages, like = layers.stages, layers.weights[0]
        normed = layers.input(input, options.norm(*tensors[1:3]))
        stack = stages.empty(like, normed.shape[0], layers.width)
        low = layers.forward(normed, stack)

        # Each token's heads lie together, which attention's result then does too.
        (batch, length, _), heads = input.shape, []
        for weight in layers.weights:
            rows = weight.shape[0]
            shape = batch, rows // size, length, size
            strides = length * rows, size, rows, 1
            heads.append(stages.empty(like, *shape, strides=strides))
        if stages.recipe and stack.numel():
            named = _head_arguments(heads, tensors[3:], layers, options.interleaved)
            stages.launch(_heads_kernel, _rounded(len(stack)), {}, stack=stack, **named)
        has_norms = tensors[3] is not None or tensors[4] is not None
        passed = input if options.adds_input else None
        return *heads, passed, stack if has_norms and options.keep else None, low

    def backward(
        self, grads: Sequence, tensors: Sequence, kept: Sequence, linears: list,
        options: _BlockOptions, needs: Sequence[bool], layer_needs: list,
    ) -> tuple:  # fmt: skip
        (layers,), (stack, low), input = linears, kept, tensors[0]
        stages, (batch, length, _), size = layers.stages, input.shape, options.head_dim
        d_stack, d_heads = layers.new_results(batch * length), []
        for grad, weight in zip(grads, layers.weights, strict=False):
            shape = batch, weight.shape[0] // size, length, size
            d_heads.append(stages.zeros(weight).expand(shape) if grad is None else grad)

        d_q_norm, d_k_norm = map(stages.like, tensors[3:5], needs[3:5])
        if stages.recipe:
            programs = _rounded(len(d_stack)) if d_stack.numel() else 0
            if any(needs[3:5]):  # Each program then leaves a row of sums.
                programs = min(programs, 8 * stages.recipe.plan.gpu.sms)
            named = _head_arguments(d_heads, tensors[3:], layers, options.interleaved)
            named["d_q_weight"] = stages.room_for_sums(programs, d_q_norm)
            named["d_k_weight"] = stages.room_for_sums(programs, d_k_norm)
            named |= {"d_stack": d_stack, "stack": stack}
            stages.launch(_heads_gradient_kernel, programs, {}, **named)
            stages.sum_rows(named["d_q_weight"], d_q_norm)
            stages.sum_rows(named["d_k_weight"], d_k_norm)

        skipped = stages.rows(grads[3]) if options.adds_input else None
        d_input, d_weight, d_bias, *d_layers = _first_layers_gradients(
            _LinearGradients(layers, d_stack), input, options.norm(*tensors[1:3]), low,
            skipped, needs[:3], layer_needs[0],
        )  # fmt: skip
        return d_input, d_weight, d_bias, d_q_norm, d_k_norm, None, None, *d_layers


class _PackedOp(_BlockOp):
    """One layer for q, k and v. Its own tensors are the input and its norm's two."""

    name, own_tensors, groups, results, kept = "packed", 3, (1,), 2, 1
    prefixes = ("qkv_",)

    def __call__(
        self, is_direct: bool, input: Tensor, layer: tuple, norm: tuple,
        norm_options: _NormOptions,
    ) -> tuple:  # fmt: skip
        """Gives the layer's result and the input."""
        cast, of_layer, scalings = _as_the_op_takes(
            self.function, input, norm[0] is not None, [layer]
        )
        tensors = cast, *norm, *of_layer
        keep = self.keeps(tensors)
        passes = keep and _can_pass_on(input, cast, is_direct)
        result, passed, _ = self.call(
            is_direct, tensors, scalings, norm_options, keep, adds_input=passes
        )
        return result, passed if passes else input

    def check(self, tensors: Sequence, layers: list, options: _BlockOptions) -> None:
        input, weight = tensors[0], layers[0].weight
        checks = _Checks(self.own.module, self.function, input, "qkv_weight", weight)
        checks.layer("qkv_", layers[0], weight.shape)
        checks.normed_input(*tensors[1:3])

    def forward(
        self, tensors: Sequence, linears: list, options: _BlockOptions
    ) -> tuple:
        (layer,), input = linears, tensors[0]
        normed = layer.input(input, options.norm(*tensors[1:3]))
        out, _, low = _last_layer(layer, normed, None, None, input.shape[:-1])
        return out, input if options.adds_input else None, low

    def backward(
        self, grads: Sequence, tensors: Sequence, kept: Sequence, linears: list,
        options: _BlockOptions, needs: Sequence[bool], layer_needs: list,
    ) -> tuple:  # fmt: skip
        (layer,), (low,), input = linears, kept, tensors[0]
        stages, grad = layer.stages, grads[0]
        if grad is None:
            grad = stages.zeros(layer.weights[0], *input.shape[:-1], layer.width)
        skipped = stages.rows(grads[1]) if options.adds_input else None
        found = _first_layers_gradients(
            _LinearGradients(layer, stages.rows(grad)), input,
            options.norm(*tensors[1:3]), low, skipped, needs, layer_needs[0],
        )  # fmt: skip
        return tuple(found)


def _can_pass_on(input: Tensor, cast: Tensor, is_direct: bool) -> bool:
    """Only a direct call can return its input, and so add up its two gradients."""
    return is_direct and cast is input and input.requires_grad


def _check_heads(
    function: str, input: Tensor, size: Any, weights: tuple, cos: Any, sin: Any
) -> None:
    heights = [weight.shape[0] for weight in weights]
    if input.dim() != 3:
        raise RuntimeError(
            f"{function}: input must be (B, S, H), got {tuple(input.shape)}"
        )
    if size < 2 or any(x % size or not x for x in heights):
        wanted = f"an int from 2 up that divides the heights of q and k, {heights}"
        raise RuntimeError(f"{function}: head_dim must be {wanted}, got {size!r}")
    if cos is not None or sin is not None:
        _check_tables(function, input, input.shape[1], size, cos, sin)


def _check_tables(
    function: str, first: Tensor, length: int, size: int, cos: Any, sin: Any
) -> None:
    """`first` gives the batch and the device."""
    if cos is None or sin is None or cos.dim() != 3:
        raise RuntimeError(
            f"{function}: cos and sin must both be given, as (B or 1, S, R)"
        )
    rotated = cos.shape[2]
    if rotated % 2 or not 0 < rotated <= size:
        wanted = f"an even width from 2 to head_dim, which is {size}"
        raise RuntimeError(f"{function}: cos must have {wanted}, got {rotated}")
    shape = 1 if cos.shape[0] == 1 else first.shape[0], length, rotated
    for name, x in {"cos": cos, "sin": sin}.items():
        _expect(f"{function}: {name}", x, _FLOATS, first.device)
        _expect_shape(f"{function}: {name}", x, shape)


def _refuse_trained_tables(function: str, cos: Any, sin: Any) -> None:
    if _needs_gradient(cos, sin):
        raise RuntimeError(f"{function}: cos and sin get no gradient. Detach them")


class _ProjectionOp(_BlockOp):
    """Its own tensors are the input, the residual, and the two of the last norm."""

    name, own_tensors, groups, kept, residual = "projection", 4, (1,), 2, 1
    before_layers, prefixes = 1, ("",)

    def __call__(
        self, is_direct: bool, input: Tensor, layer: tuple, post_norm: tuple,
        residual: Any, norm_options: _NormOptions,
    ) -> Tensor:  # fmt: skip
        input, of_layer, scalings = _as_the_op_takes(
            self.function, input, False, [layer]
        )
        tensors = input, residual, *post_norm, *of_layer
        keep = self.keeps(tensors)
        return self.call(is_direct, tensors, scalings, norm_options, keep)[0]

    def check(self, tensors: Sequence, layers: list, options: _BlockOptions) -> None:
        (input, residual, *post_norm), weight = tensors, layers[0].weight
        checks = _Checks(self.own.module, self.function, input, "weight", weight)
        checks.layer("", layers[0], weight.shape)
        checks.normed_input()
        checks.residual(residual, weight.shape[0])
        checks.norm("post_norm", post_norm[0], post_norm[1], weight.shape[0])

    def forward(
        self, tensors: Sequence, linears: list, options: _BlockOptions
    ) -> tuple:
        input, residual, norm = *tensors[:2], options.norm(*tensors[2:4])
        x = linears[0].stages.rows(input)
        return _last_layer(linears[0], x, norm, residual, input.shape[:-1])

    def backward(
        self, grads: Sequence, tensors: Sequence, kept: Sequence, linears: list,
        options: _BlockOptions, needs: Sequence[bool], layer_needs: list,
    ) -> tuple:  # fmt: skip
        input, (unnormed, low), norm = tensors[0], kept, options.norm(*tensors[2:4])
        stages = linears[0].stages
        layer, *d_norm = _before_last_norm(
            linears[0], stages.rows(grads[0]), norm, unnormed, needs[2:4]
        )
        d_input, _, _, *d_layer = _first_layers_gradients(
            layer, input, None, low, None, needs[:1], layer_needs[0]
        )
        return d_input, None, *d_norm, *d_layer
