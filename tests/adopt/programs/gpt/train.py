"""Trains the GPT on random tokens, with fp32 parameters under autocast."""

import argparse
import os

import torch
from gpt_model import GPT, Config


def parse(words=None):
    parser = argparse.ArgumentParser()
    sizes = {"vocabulary": 50304, "length": 1024, "width": 768, "heads": 12, "layers": 12}
    for name, default in (sizes | {"batch": 12, "steps": 3, "dropout": 0.0}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(words)


def build(args):
    torch.manual_seed(0)
    sizes = args.vocabulary, args.length, args.width, args.heads, args.layers
    return GPT(Config(*sizes, args.dropout)).to(args.device)


def next_batch(args):
    tokens = torch.randint(args.vocabulary, (args.batch, args.length + 1), device=args.device)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def loss_of(model, tokens, targets):
    with torch.autocast(tokens.device.type, torch.bfloat16):
        _, loss = model(tokens, targets)
    return loss


def main(args):
    model = build(args)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    os.makedirs("out", exist_ok=True)
    with open("out/log.txt", "w") as log:
        for step in range(args.steps):
            if step % 2 == 0:
                with torch.no_grad():
                    print(f"validation {loss_of(model, *next_batch(args)):.4f}", file=log)
                torch.save(model.state_dict(), "out/checkpoint.pt")
            loss = loss_of(model, *next_batch(args))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"loss {loss:.4f}")


if __name__ == "__main__":
    main(parse())
