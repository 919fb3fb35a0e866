"""The ops of a block

M counts the tokens, and K is the model's width. N is the inner width of an MLP, or
all heads of q together. For a packed weight it is that weight's height, and the
projection is then taken to be square.
"""

import argparse
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kgen.runtime.precompile.calls import (
    _TORCH_DTYPES,
    _argument_dtype,
    _meta_tensor,
    _SampleCall,
)
from kgen.runtime.precompile.families.plain import _PlainFamily
from kgen.runtime.precompile.flags import _chosen_values, _does_not_apply
from kgen.runtime.precompile.requests import _Request, _Sample
from kgen.runtime.table import _parse_size, _TableRow


@dataclasses.dataclass(frozen=True)
class _BlockFamily(_PlainFamily):
    """In its facts, R is an adapter's rank, and D a head's size. V is the height of
    the weights of k and v, and P the part of a head that RoPE rotates.
    """

    # For each public function: its required tensors, and all that it takes.
    functions: dict[str, tuple[list[str], list[str]]]
    usual: Sequence[str]  # The optional tensors of a Llama.
    switches: Sequence[str]  # The keywords that choose other kernels.
    packed: str  # The function for one weight of q, k and v, if the module has one.
    rope: str  # Likewise that for RoPE alone.

    # Its flags.
    given: Sequence[str] = ()
    rank: int = 0
    dropout: bool = False
    head_dim: int = 0
    kv_heads: int = 0
    rotated: int = 0

    @property
    def choices(self) -> list[str]:
        required = {name for names, _ in self.functions.values() for name in names}
        optional = [name for name in self.facts.inputs if name not in required]
        forms = ["packed", "rope"] if self.rope else ["ungated"]
        return [*optional, *self.switches, *forms, "autocast", "nothing"]

    @property
    def own_flags(self) -> list[str]:
        adapters = any(name.endswith("lora_a") for name in self.facts.inputs)
        names = ["rank", "dropout"] if adapters else []
        if "cos" in self.facts.inputs:
            names += "head_dim", "kv_heads", "rotated"
        return names

    def add_flags(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        summary = (
            f"a keyword or form that the call has; default: {', '.join(self.usual)}"
        )
        add("--given", action="append", choices=self.choices, help=summary)
        if "rank" in self.own_flags:
            add("--rank", type=int, required=True, help="of each adapter")
            add("--dropout", action="store_true", help="the adapters have it")
        if "head_dim" in self.own_flags:
            add("--head-dim", type=int, default=0, help="a head's size")
            add("--kv-heads", type=int, default=0, help="default: as many as q has")
            add("--rotated", type=int, default=0, help="cos's width; default: a head's")

    def with_flags(self, given: Any = None, **flags: Any) -> "_BlockFamily":
        for name, value in flags.items():
            if name not in self.own_flags:
                raise _does_not_apply(self.facts, name)
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"{name} must be a whole number, got {value!r}")
        if "rank" in self.own_flags and not flags.get("rank"):
            raise ValueError(f"rank must be 1 or more, got {flags.get('rank')!r}")
        given = _chosen_values("given", given, self.choices) or self.usual
        return dataclasses.replace(self, given=given, **flags)

    def for_row(self, row: _TableRow | None) -> "_BlockFamily":
        """A row's `given` replaces the flags, but for those of the adapters."""
        if row is None or not row.given:
            return self
        words = [word.partition("=") for word in row.given.lower().split()]
        given = [name for name, _, size in words if not size]
        sizes = {name: _parse_size(size) for name, _, size in words if size}
        adapters = [name for name in self.given if "lora" in name]
        kept = {"rank": self.rank} if "rank" in self.own_flags else {}
        return _BlockFamily.with_flags(self, [*given, *adapters], **kept | sizes)

    def requests(self, request: _Request) -> Iterable[_Request]:
        family = self.for_row(request.row)
        size, is_packed = family.head_dim, "packed" in family.given
        if "head_dim" in self.own_flags and not (size or is_packed):
            raise ValueError("head_dim must be 1 or more. Give --head-dim")
        if size and any(n % size for n in request.shape["N"]):
            raise ValueError(f"N must be a multiple of head_dim, {size}")
        yield request

    def calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        family = self.for_row(sample.row)
        if "rope" in family.given:
            return [family.rope_call(sample)]
        calls = [*family.block_calls(sample)]
        if "autocast" in family.given:  # Some models keep their residual in float32.
            flags = dataclasses.replace(sample.flags, fp32=["input", "residual"])
            calls += family.block_calls(dataclasses.replace(sample, flags=flags))
        return calls

    def rope_call(self, sample: _Sample) -> _SampleCall:
        """Its heads are views of their layers' results, as in transformers."""
        call = self.call(self.rope, ["cos", "sin"], sample)
        call.others["interleaved"] = "interleaved" in self.given
        tokens, heads = sample.sizes["M"], sample.sizes["N"] // self.head_dim
        for name, count in {"q": heads, "k": self.kv_heads or heads}.items():
            x = _meta_tensor(
                (1, tokens, count, self.head_dim), _argument_dtype(name, sample)
            )
            call.trainable[name] = x.transpose(1, 2)
        return call

    def block_calls(self, sample: _Sample) -> Iterable[_SampleCall]:
        left_out = self.facts.function if "packed" in self.given else self.packed
        for function, (required, taken) in self.functions.items():
            if function == left_out:
                continue
            names = [*required, *(name for name in self.given if name in taken)]
            call = self.call(function, names, sample)
            if "residual" in names and "gate_weight" in names:  # It is the input.
                del call.trainable["residual"]
                call.others["residual"] = call.trainable["input"]
            if "head_dim" in taken:  # Its fourth result is the projection's residual.
                call.others["head_dim"] = self.head_dim
                call.others["return_input"] = "residual" in self.given
            if "ungated" in self.given:
                for name in [name for name in call.trainable if name.startswith("up_")]:
                    del call.trainable[name]
                call.others["up_weight"] = None
            if self.dropout:
                call.others["dropout"] = 0.125  # Any amount has the same kernels.
            yield call

    def call(self, function: str, names: Sequence[str], sample: _Sample) -> _SampleCall:
        sizes = sample.sizes | {"1": 1, "R": self.rank, "D": self.head_dim}
        sizes["V"] = self.kv_heads * self.head_dim or sizes["N"]
        sizes["P"] = self.rotated or self.head_dim
        if "packed" in self.given and function != self.packed:
            sizes["N"] = sizes["K"]
        axes = self.facts.operands | self.facts.inputs
        autocast = _TORCH_DTYPES[sample.dtype] if "autocast" in self.given else None
        call = _SampleCall({}, {}, function, autocast)
        for name in names:
            if name in self.switches:
                call.others[name] = True
                continue
            shape, dtype = [sizes[x] for x in axes[name]], _argument_dtype(name, sample)
            if autocast and name not in ("input", "residual"):
                dtype = torch.float32
            if name == "input" and "weight" in names:  # It is an attention's result.
                shape[-1], dtype = sizes["N"], _TORCH_DTYPES[sample.dtype]
            arguments = call.others if name in ("cos", "sin") else call.trainable
            arguments[name] = _meta_tensor(shape, dtype)
        return call
