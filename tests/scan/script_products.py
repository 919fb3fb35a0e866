"""Products of every kind, told apart by their m. It prints the bits of some results."""

import gc
import os
import threading
import zlib
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def show(*tensors):
    print(*(zlib.crc32(x.detach().float().contiguous().numpy().tobytes()) for x in tensors))


def leaf(*shape, **options):
    return randn(shape, requires_grad=True, **options)


def train(result):
    result.backward(torch.ones_like(result))
    return result


class Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(b)
        return a @ b

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0].T, None


torch.manual_seed(0)
gc.collect()
layer = nn.Linear(8, 16)

for _ in range(2):
    show(train(layer(randn(3, 5, 8))), layer.weight.grad)
layer(leaf(20, 8))
with torch.no_grad():
    layer(randn(21, 8))
with torch.inference_mode():
    show(layer(randn(22, 8)), randn(22, 3) @ randn(3, 4))
with torch.autocast("cpu"):
    show(train(layer(randn(23, 8))))
train(F.linear(leaf(8, 24).T, randn(8, 16).T))
show(F.linear(randn(5, 5, 8).transpose(0, 1), randn(16, 8)))
train(checkpoint(lambda x: layer(x).sin(), leaf(26, 8), use_reentrant=False))
train(checkpoint(layer, leaf(27, 8), use_reentrant=True))
thread = threading.Thread(target=lambda: train(layer(randn(28, 8))))
thread.start()
thread.join()
with torch.device("meta"):
    train(nn.Linear(4096, 4096, bias=False).half()(randn(29, 4096).half()))

train(randn(5, 6, 3) @ leaf(4, 3).T)
torch.einsum("bij,bjk->bik", randn(2, 31, 4), randn(2, 4, 5))
randn(33, 3) @ randn(3)
for shape in ((35, 1), (4,), (35, 4)):
    for bias in (randn(shape), randn(shape).expand(35, 4)):
        show(torch.addmm(bias, randn(35, 3), randn(3, 4), beta=0.5, alpha=3))
train(torch.baddbmm(leaf(36, 4), randn(2, 36, 3), leaf(2, 3, 4)))
out = torch.empty(37, 4)
assert torch.mm(randn(37, 3), randn(3, 4), out=out) is out
assert out.addmm_(randn(37, 3), randn(3, 4)) is out

attention = nn.MultiheadAttention(32, 4, batch_first=True)
x = randn(2, 17, 32)
show(train(attention(x, x, x)[0]), attention.in_proj_weight.grad)
with torch.no_grad():
    x = randn(2, 19, 32)
    show(attention.eval()(x, x, x)[0])

half, ends = {"dtype": torch.bfloat16}, torch.tensor([16, 40], dtype=torch.int32)
train(F.grouped_mm(leaf(40, 16, **half), leaf(2, 16, 24, **half), offs=ends))
F.grouped_mm(randn(48, 16, **half).T, randn(48, 24, **half), offs=ends)

train(Own.apply(leaf(41, 8), randn(8, 5)))
a, b = leaf(42, 8), leaf(8, 5)
(slope,) = torch.autograd.grad((a @ b).square().sum(), a, create_graph=True)
torch.autograd.grad(slope.sum(), a)
hooked = layer(randn(49, 8))
hooked.register_hook(lambda grad: grad + (randn(43, 7) @ randn(7, 2)).sum())
train(hooked)
torch.vmap(torch.matmul, in_dims=(0, None))(randn(44, 8), randn(8, 5))
jagged = torch.nested.nested_tensor([randn(20, 8), randn(31, 8)], layout=torch.jagged)
train(layer(jagged).values())
with FlopCounterMode(display=False) as counter:
    train(layer(randn(45, 8)))
print(counter.get_total_flops())
with suppress(RuntimeError):
    layer(randn(46, 7))

torch._int_mm(torch.ones(32, 8, dtype=torch.int8), torch.ones(8, 8, dtype=torch.int8))
with torch.device("meta"):
    a, b = (torch.empty(rows, 256, dtype=torch.float8_e4m3fn) for rows in (52, 128))
    one, by_row, by_column = torch.ones(()), torch.ones(52, 1), torch.ones(1, 128)
    torch._scaled_mm(a, b.T, one, one, randn(128).half(), out_dtype=torch.float16)
    F.scaled_mm(a, b.T, by_row, F.ScalingType.RowWise, by_column, F.ScalingType.RowWise)
    a = a[:2]  # The rest are not served, and must not weigh on the shares.
    torch._scaled_mm(a, b.T, one, one)
    torch._scaled_mm(a.to(torch.float8_e5m2), b.T, one, one, out_dtype=torch.float32)
    torch._scaled_mm(a, b.T, torch.ones(2, 2).T, torch.ones(2, 128), out_dtype=torch.float32)

randn(2, 2).double() @ randn(2, 2).double()
layer(randn(0, 8))
F.grouped_mm(randn(2, 8, 16, **half), randn(16, 40, **half), offs=ends)

child = os.fork()
randn(47, 3) @ randn(3, 4)
if child == 0:
    os._exit(0)
os.waitpid(child, 0)
