"""Swaps generated layers into a GPT-2 from transformers. This is the part to copy."""

from collections.abc import Callable

from torch import Tensor, nn
from transformers import GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from generated.linear_bf16 import Linear, linear
from generated.linear_gelu_tanh_bf16 import linear_gelu_tanh


class GeneratedConv1D(nn.Module):
    """Shares a Conv1D's parameters. Its weight is (in, out), and `.T` copies nothing."""

    def __init__(self, layer: Conv1D, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.weight, self.bias, self.function = layer.weight, layer.bias, function

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input, self.weight.T, self.bias)


def swap_layers(model: GPT2LMHeadModel) -> None:
    activation = model.config.activation_function
    if activation not in ("gelu_new", "gelu_pytorch_tanh"):
        raise ValueError(f"the fused layer computes GELU with tanh, but the model has {activation}")
    for block in model.transformer.h:
        block.attn.c_attn = GeneratedConv1D(block.attn.c_attn, linear)
        block.attn.c_proj = GeneratedConv1D(block.attn.c_proj, linear)
        block.mlp.c_fc = GeneratedConv1D(block.mlp.c_fc, linear_gelu_tanh)
        block.mlp.act = nn.Identity()  # c_fc applies it now.
        block.mlp.c_proj = GeneratedConv1D(block.mlp.c_proj, linear)
    model.lm_head = Linear.from_linear(model.lm_head)  # Stays tied to the embedding.


def count_swapped(model: GPT2LMHeadModel) -> int:
    """Asserts that every layer with a matrix product is a generated one."""
    layers = [x for x in model.modules() if isinstance(x, (Conv1D, GeneratedConv1D, nn.Linear))]
    swapped = sum(isinstance(layer, (GeneratedConv1D, Linear)) for layer in layers)
    assert swapped == len(layers), f"swapped {swapped} of {len(layers)} layers"
    return swapped
