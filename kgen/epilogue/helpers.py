"""The Triton functions that an epilogue's lines call, one template for each."""

from collections.abc import Iterable

# Each file of templates/epilogue/functions/ with the helpers that it calls, in a module's order.
HELPERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("relu", "minimum", "maximum", "clamp", "sign", "exp", "pow"), ()),
    **dict.fromkeys(("tanh", "silu", "gelu", "gelu_tanh", "fast_tanh"), ()),
    **dict.fromkeys(("fast_silu", "fast_gelu", "fast_gelu_tanh"), ("fast_tanh",)),
    **dict.fromkeys(("gelu_slope", "gelu_tanh_slope"), ()),
}


def with_dependencies(called: Iterable[str]) -> list[str]:
    """These helpers and all that they call, each after those that it calls."""
    needed = set(called)
    for name in reversed(HELPERS):
        if name in needed:
            needed.update(HELPERS[name])
    return sorted(needed, key=list(HELPERS).index)
