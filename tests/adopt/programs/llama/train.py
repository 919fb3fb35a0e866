"""A Llama in bf16, with squared ReLU, a soft cap and a padded vocabulary. The loop has the loss."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-5):
        super().__init__()
        self.scale, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return normed.type_as(x) * self.scale


def apply_rope(q, k, turns):
    """Each two neighbours are a complex number, which `turns` rotates."""
    rotated = []
    for heads in q, k:
        pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
        rotated.append(torch.view_as_real(pairs * turns[:, None]).flatten(3).type_as(heads))
    return tuple(rotated)


class Attention(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.size = args.width // args.heads
        self.wq = nn.Linear(args.width, args.width, bias=False)
        self.wk = nn.Linear(args.width, args.kv_heads * self.size, bias=False)
        self.wv = nn.Linear(args.width, args.kv_heads * self.size, bias=False)
        self.wo = nn.Linear(args.width, args.width, bias=False)

    def forward(self, x, turns):
        shape = *x.shape[:2], -1, self.size
        q, k, v = self.wq(x).view(shape), self.wk(x).view(shape), self.wv(x).view(shape)
        q, k = apply_rope(q, k, turns)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.w1 = nn.Linear(args.width, 4 * args.width, bias=False)
        self.w2 = nn.Linear(4 * args.width, args.width, bias=False)

    def forward(self, x):
        return self.w2(F.relu(self.w1(x)).square())


class Layer(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(args.width), Attention(args)
        self.ffn_norm, self.feed_forward = RMSNorm(args.width), FeedForward(args)

    def forward(self, x, turns):
        h = x + self.attention(self.attention_norm(x), turns)
        return h + self.feed_forward(self.ffn_norm(h))


class Llama(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.vocabulary, self.cap = args.vocabulary, 15.0
        padded = -(-args.vocabulary // 128) * 128
        self.embed = nn.Embedding(padded, args.width)
        self.layers = nn.ModuleDict({str(i): Layer(args) for i in range(args.layers)})
        self.norm = RMSNorm(args.width)
        self.output = nn.Linear(args.width, padded, bias=False)
        rates = 10000 ** -torch.linspace(0, 1, args.width // args.heads // 2)
        angles = torch.outer(torch.arange(args.length), rates).to(args.device)
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def forward(self, tokens):
        h = self.embed(tokens)
        for layer in self.layers.values():
            h = layer(h, self.turns[: tokens.shape[1]])
        logits = self.output(self.norm(h))[..., : self.vocabulary].float()
        return self.cap * torch.tanh(logits / self.cap)


def parse(words=None):
    parser = argparse.ArgumentParser()
    sizes = {"vocabulary": 50257, "length": 1024, "width": 1024, "heads": 16, "kv-heads": 4}
    for name, default in (sizes | {"layers": 12, "batch": 12, "steps": 3}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(words)


def build(args):
    torch.manual_seed(0)
    return Llama(args).to(args.device, torch.bfloat16)


def next_batch(args):
    tokens = torch.randint(args.vocabulary, (args.batch, args.length + 1), device=args.device)
    return tokens[:, :-1], tokens[:, 1:]


def loss_of(model, tokens, labels):
    predictions = model(tokens)
    return F.cross_entropy(predictions.flatten(0, 1), labels.flatten(0, 1))


def main(args):
    model = build(args)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(args.steps):
        optimizer.zero_grad()
        loss = loss_of(model, *next_batch(args))
        loss.backward()
        optimizer.step()
        print(f"loss {loss:.4f}")


if __name__ == "__main__":
    main(parse())
