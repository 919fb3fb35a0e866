"""A model that is not transformers', and the loss that swap cannot reach in it"""

import inspect
from typing import Any

from torch import nn

from kgen.runtime.swap.layers import _is_from, _is_model
from kgen.runtime.swap.logits import _line_of_loss

_NEEDS_A_PATCH = "`kgen adopt --script` writes the patch that fuses it"


def _own_methods(model: nn.Module) -> list[Any]:
    """Those of its modules' classes that are no library's."""
    classes = dict.fromkeys(x for each in model.modules() for x in type(each).__mro__)
    members = [x for cls in classes for x in vars(cls).values()]
    unwrapped = [inspect.unwrap(x) for x in members if inspect.isfunction(x)]
    functions = [x for x in unwrapped if inspect.isfunction(x)]
    return [x for x in functions if not _is_from(x, "torch", "transformers")]


def _reads_global(function: Any, value: Any) -> bool:
    names = function.__code__.co_names
    return any(function.__globals__.get(name) is value for name in names)


def _missed_loss(model: nn.Module) -> str | None:
    """Where a language model's own code has its loss. None for any other model."""
    modules = [*model.modules()]
    sizes = [x.num_embeddings for x in modules if isinstance(x, nn.Embedding)]
    if not sizes or any(map(_is_model, modules)):
        return None
    methods = _own_methods(model)
    for function in methods:
        if "cross_entropy" in function.__code__.co_names:
            return f"it is computed at {_line_of_loss(function)}. {_NEEDS_A_PATCH}"
    forward = next((x for x in methods if x.__name__ == "forward"), None)
    names = set(forward.__code__.co_names if forward else ())
    is_tied = "weight" in names and not names.isdisjoint(("linear", "T", "t"))
    # A head may have some more rows than the vocabulary, to pad it.
    padded = range(max(sizes), max(sizes) + max(128, max(sizes) // 8))
    heads = [x for x in modules if isinstance(x, nn.Linear)][-1:]
    if is_tied or any(head.out_features in padded for head in heads):
        place = f" at {_line_of_loss(forward)}" if forward else ""
        return f"its logits leave the forward{place}. {_NEEDS_A_PATCH}"
    return None
