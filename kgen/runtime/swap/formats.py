"""How other libraries store a quantised layer

Each format gives views of the layer's own tensors, as a generated function takes
them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kgen.runtime.swap.layers import _is_defined_in, _is_linear, _own_forward, _Unfit

_BITSANDBYTES = "bitsandbytes.nn.modules"
_FINE_GRAINED = "transformers.integrations.finegrained_fp8"
# What quantises activations. They stay wide, so nothing reads these.
_OF_ACTIVATIONS = {"input_scale", "input_zero_point", "activation_scale"}


def _is_of_class(layer: Any, module: str, name: str) -> bool:
    forward = _own_forward(layer)
    return _is_defined_in(forward, module) and forward.__qualname__ == f"{name}.forward"


def _unserved(scheme: str) -> _Unfit:
    return _Unfit(f"its scheme, {scheme}, is not served")


def _frozen(x: Tensor) -> Tensor:
    """With an axis at least. A needless view would slow each step of decoding."""
    x = x.detach() if x.requires_grad and torch.is_grad_enabled() else x
    return x if x.dim() else x[None]


class _Format:
    keeps_dtype = False  # Whether its result has the input's dtype under autocast too.

    def has(self, layer: Any) -> bool:
        raise NotImplementedError

    def kind(self, layer: Any) -> str:
        """As --weights names it. Raises _Unfit for a scheme that no kernel reads."""
        raise NotImplementedError

    def is_compressed(self, layer: Any) -> bool:
        """Whether the layer's own forward cannot read what it stores."""
        return False

    def quantises_activations(self, layer: Any) -> bool:
        return False

    def held(self, layer: Any) -> Tensor | None:
        """The weight as it is held, or None if that is no longer as `kind` found it."""
        raise NotImplementedError

    def arguments(self, layer: Any) -> dict[str, Any]:
        raise NotImplementedError


class _Bitsandbytes(_Format):
    keeps_dtype = True

    def has(self, layer: Any) -> bool:
        names = "Linear4bit", "Linear8bitLt"
        return any(_is_of_class(layer, _BITSANDBYTES, name) for name in names)

    def state(self, layer: Any) -> Any:
        """FSDP replaces the weight by a plain tensor."""
        state = getattr(layer.weight, "quant_state", None)
        return layer.quant_state if state is None else state

    def kind(self, layer: Any) -> str:
        if not _is_of_class(layer, _BITSANDBYTES, "Linear4bit"):
            raise _unserved("bitsandbytes' int8")
        if (state := self.state(layer)) is None:
            raise _Unfit(
                "bitsandbytes has not quantised it yet. Move it to a GPU first"
            )
        if not self.is_nf4(state):
            scheme = f"{state.quant_type} in blocks of {state.blocksize}"
            raise _unserved(f"bitsandbytes' {scheme}")
        if layer.in_features % 64:
            raise _unserved("nf4 with blocks that span two rows")
        return "nf4"

    def is_nf4(self, state: Any) -> bool:
        is_usual = state.quant_type == "nf4" and state.blocksize == 64
        return is_usual and (not state.nested or state.state2.blocksize == 256)

    def held(self, layer: Any) -> Tensor | None:
        state, weight = self.state(layer), layer.weight
        if state is None or getattr(state, "packing_format_for_cpu", False):
            return None
        values = 2 * weight.numel() * weight.element_size()  # A shard has fewer.
        is_whole = values == layer.out_features * layer.in_features
        return weight if is_whole and self.is_nf4(state) else None

    def arguments(self, layer: Any) -> dict[str, Any]:
        state, n = self.state(layer), layer.out_features
        weight = layer.weight.data.view(torch.uint8).view(n, -1)
        found = {"weight": weight, "scale": state.absmax.view(n, -1)}
        if state.nested:
            found["nested"] = state.state2.code, state.state2.absmax, state.offset
        return found


class _BlockFp8(_Format):
    """transformers' own."""

    def has(self, layer: Any) -> bool:
        return _is_of_class(layer, _FINE_GRAINED, "FP8Linear")

    def kind(self, layer: Any) -> str:
        if layer.block_size is not None and tuple(layer.block_size) != (128, 128):
            raise _unserved(f"FP8 in blocks of {tuple(layer.block_size)}")
        if self.held(layer) is None:
            dtypes = layer.weight.dtype, layer.weight_scale_inv.dtype
            raise _unserved(f"FP8 with a weight and scales of {dtypes}")
        return "fp8"

    def quantises_activations(self, layer: Any) -> bool:
        return True

    def held(self, layer: Any) -> Tensor | None:
        weight, scale = layer.weight, layer.weight_scale_inv
        is_fp8 = weight.dtype == torch.float8_e4m3fn and scale.element_size() > 1
        is_whole = weight.shape == (layer.out_features, layer.in_features)
        return weight if is_fp8 and is_whole else None

    def arguments(self, layer: Any) -> dict[str, Any]:
        scale = _frozen(layer.weight_scale_inv)  # It multiplies.
        return {"weight": _frozen(layer.weight), "scale": scale}


class _Scheme(NamedTuple):
    """How compressed-tensors has quantised a weight."""

    kind: str
    is_symmetric: bool
    sharing: str  # What has one scale: a tensor, a channel, a group or a block.
    size: Any  # Of a group or a block.

    @staticmethod
    def of(fields: dict[str, Any]) -> "_Scheme":
        """Takes those of a config, or of the library's own class."""
        words = fields["type"], fields["strategy"]
        number, sharing = (getattr(x, "value", x) for x in words)
        kind = f"{'fp' if number == 'float' else number}{fields['num_bits']}"
        size = fields.get("block_structure" if sharing == "block" else "group_size")
        return _Scheme(kind, fields.get("symmetric", True), sharing, size)

    def __str__(self) -> str:
        name = f"{self.kind} by {self.sharing}"
        if self.sharing not in ("tensor", "channel"):
            name += f" of {self.size}"
        return name if self.is_symmetric else f"asymmetric {name}"

    def scale_shapes(self, n: int, k: int) -> list[tuple]:
        """Those that a kernel reads as this scheme means them."""
        kind, is_symmetric, sharing, size = self
        is_known = kind in ("int8", "fp8") or (kind == "int4" and k % 8 == 0)
        if not (is_known and is_symmetric):
            return []
        if sharing == "channel":
            return [(n, 1)]
        if sharing == "tensor" and kind != "int4":
            return [(), (1,)]
        if sharing == "block" and kind == "fp8" and list(size) == [128, 128]:
            return [(math.ceil(n / 128), math.ceil(k / 128))]
        groups = {"int4": (32, 64, 128), "int8": (128,)}.get(kind, ())
        is_grouped = sharing == "group" and size in groups and k % size == 0
        return [(n, k // size)] if is_grouped else []


class _CompressedTensors(_Format):
    """Its layers cannot run as they are loaded. A hook first widens them all."""

    def has(self, layer: Any) -> bool:
        return "quantization_scheme" in vars(layer)

    def is_compressed(self, layer: Any) -> bool:
        return vars(layer).get("quantization_status") == "compressed"

    def kind(self, layer: Any) -> str:
        if not (issubclass(type(layer), nn.Linear) and _is_linear(layer)):
            raise _unserved(f"a quantised {type(layer).__name__}")
        if not self.is_compressed(layer) or not layer.quantization_scheme.weights:
            raise _Unfit("it is not compressed. A model's first call widens its layers")
        if type(layer._parameters) is not dict:
            raise _Unfit("it is offloaded")
        scheme = _Scheme.of(vars(layer.quantization_scheme.weights))
        tensors = layer._parameters | layer._buffers
        known = {"weight", "weight_packed", "weight_shape", "weight_scale", "bias"}
        held = {key for key, x in tensors.items() if x is not None}
        shapes = scheme.scale_shapes(layer.out_features, layer.in_features)
        if layer.weight_scale.shape not in shapes:
            raise _unserved(str(scheme))
        if others := held - known - _OF_ACTIVATIONS:
            raise _unserved(f"{scheme} with {min(others)}")
        if self.held(layer) is None:
            raise _unserved(f"{scheme}, as it is packed")
        return scheme.kind

    def quantises_activations(self, layer: Any) -> bool:
        scheme = layer.quantization_scheme
        return bool(scheme.input_activations or scheme.output_activations)

    def held(self, layer: Any) -> Tensor | None:
        n, k, tensors = layer.out_features, layer.in_features, layer._parameters
        if (weight := tensors.get("weight_packed")) is not None:
            words = math.ceil(k * layer.quantization_scheme.weights.num_bits / 32)
            fits = weight.dtype == torch.int32 and weight.shape == (n, words)
        else:
            weight, bits = tensors["weight"], layer.quantization_scheme.weights.num_bits
            is_bytes = bits == 8 and weight.dtype in (torch.int8, torch.float8_e4m3fn)
            fits = is_bytes and weight.shape == (n, k)
        return weight if fits and self.is_compressed(layer) else None

    def arguments(self, layer: Any) -> dict[str, Any]:
        tensors = layer._parameters
        if (weight := tensors.get("weight_packed")) is None:
            weight = _frozen(tensors["weight"])
        elif layer.quantization_scheme.weights.num_bits == 8:  # Bytes, each plus 128.
            weight = weight.view(torch.uint8)[:, : layer.in_features]
        return {"weight": weight, "scale": _frozen(tensors["weight_scale"])}


_COMPRESSED_TENSORS = _CompressedTensors()
_FORMATS = _Bitsandbytes(), _BlockFp8(), _COMPRESSED_TENSORS
