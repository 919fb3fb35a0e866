"""A head that is a DTensor, sharded over the vocabulary

Each rank runs the kernels on its own words. The ranks then exchange a few numbers for
each token, from which torch's own ops make the result and its gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kgen.runtime.drivers.head import _LossOptions
from kgen.runtime.drivers.loss_checks import _expect_words


def _is_split_by_words(input: Any, weight: Any) -> bool:
    """Over one axis of a mesh, and so that every rank has some."""
    placements: tuple = getattr(weight, "placements", ())
    if len(placements) != 1 or not hasattr(input, "placements"):
        return False
    is_plain_shard = type(placements[0]).__name__ == "Shard" and placements[0].dim == 0
    ranks, words = weight.device_mesh.size(), weight.shape[0]
    return is_plain_shard and -(-words // ranks) * (ranks - 1) < words


class _Shard:
    """This rank's part of a call. `finish` does to a logit what the kernels do."""

    def __init__(
        self, function: str, input: Any, weight: Any, bias: Any, target: Any,
        options: _LossOptions, finish: Callable[[Tensor], Tensor],
    ) -> None:  # fmt: skip
        from torch.distributed.tensor import DTensor, Partial, Replicate

        self.mesh, self.finish, self.words = weight.device_mesh, finish, weight.shape[0]
        whole = input.redistribute(placements=[Replicate()])
        self.input = whole.to_local(grad_placements=[Partial()])
        self.weight = weight.to_local()
        if bias is not None:
            bias = bias.redistribute(placements=weight.placements).to_local()
        self.bias = bias
        target = target.full_tensor() if isinstance(target, DTensor) else target
        self.ignored = target == options.ignore_index
        _expect_words(function, target, self.ignored, self.words)

        own = self.weight.shape[0]
        self.start = self.mesh.get_local_rank() * -(-self.words // self.mesh.size())
        self.has_target = (target >= self.start) & (target < self.start + own)
        # For a target past its words, the op gives the log of the sum of exp(logit).
        self.target = (target - self.start).where(self.has_target, own)
        self.target = self.target.masked_fill(self.ignored, -1)
        self.options = options._replace(
            smoothing=0.0, ignore_index=-1, reduction="none", is_shard=True
        )

    @property
    def tensors(self) -> tuple:
        return self.input, self.weight, self.bias, self.target

    def logit_with(self, weight: Any, bias: Any) -> Tensor:
        rows = self.input.reshape(*self.target.shape, weight.shape[-1])
        x = (rows.float() * weight.float()).sum(-1)
        return x if bias is None else x + bias

    def target_logit(self) -> Tensor:
        """0 on the ranks that lack it."""
        words = self.target.where(self.has_target, 0)
        bias = None if self.bias is None else self.bias[words]
        x = self.finish(self.logit_with(self.weight[words], bias))
        return x.where(self.has_target, 0)

    def gathered(self, *values: Tensor) -> tuple[Tensor, ...]:
        """Each with a first axis for the ranks."""
        from torch.distributed.tensor import DTensor, Shard

        own = torch.stack(values)[None]
        return DTensor.from_local(own, self.mesh, [Shard(0)]).full_tensor().unbind(1)

    def replicated(self, x: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Replicate

        return DTensor.from_local(x, self.mesh, [Replicate()])


def _loss_of_shards(loss: Any, shard: _Shard, options: _LossOptions) -> Tensor:
    """Label smoothing takes the mean logit from the mean weight, so has no epilogue."""
    picked = shard.target_logit()
    log_sums = loss(*shard.tensors, None, shard.options) + picked
    kept = picked * (1 - options.smoothing)
    if options.smoothing:
        sums = [
            x if x is None else x.sum(0, dtype=torch.float32)
            for x in shard.tensors[1:3]
        ]
        kept = kept + shard.logit_with(*sums) * (options.smoothing / shard.words)
    log_sums, kept = shard.gathered(log_sums, kept)
    losses = (log_sums - kept.sum(0)).logsumexp(0).masked_fill(shard.ignored, 0)
    if options.reduction != "none":
        losses = losses.sum()
    if options.reduction == "mean":
        losses = losses / (~shard.ignored).sum()
    return shard.replicated(losses)


def _log_probs_of_shards(log_probs: Any, shard: _Shard) -> tuple:
    log_prob, entropy, argmax, mean, squares, top = log_probs(
        *shard.tensors, shard.options
    )
    picked, share = shard.target_logit(), shard.weight.shape[0] / shard.words
    own = picked - log_prob, picked, entropy, (argmax + shard.start).float()
    log_sums, picked, entropy, argmax, mean, squares, top = shard.gathered(
        *own, mean * share, squares, top
    )
    log_shares = log_sums.log_softmax(0)  # Of each rank in a token's probability.
    results = (
        -(log_sums - picked.sum(0)).logsumexp(0),
        (log_shares.exp() * (entropy - log_shares)).sum(0),
        argmax.gather(0, top.argmax(0, keepdim=True))[0].long(),
        mean.sum(0).detach(),
        (squares + 2 * log_shares).logsumexp(0).detach(),
    )
    return tuple(shard.replicated(x.masked_fill(shard.ignored, 0)) for x in results)
