"""The same values at other strides and addresses, with NaN around them to expose a stray read."""

import torch


def _inside(tensor, *, pad=0, step=1, offset=0):
    *lead, columns = tensor.shape
    shape = torch.Size((*lead, columns * step + pad))
    memory = tensor.new_full((offset + shape.numel(),), torch.nan)
    return memory[offset:].view(shape)[..., : columns * step : step].copy_(tensor.detach())


def relaid(tensor, *, transposed=False, pad=0, step=1, offset=0):
    """`pad` lengthens each row, `step` spreads its elements, and `offset` moves the first."""
    if transposed and tensor.dim() > 1:
        view = _inside(tensor.mT, pad=pad, step=step, offset=offset).mT
    else:
        view = _inside(tensor, pad=pad, step=step, offset=offset)
    return view.detach().requires_grad_(tensor.requires_grad)


def repeated(tensor, dim):
    """Its first slice along `dim`, at a stride of 0."""
    view = tensor.narrow(dim, 0, 1).expand_as(tensor)
    return view.detach().requires_grad_(tensor.requires_grad)
