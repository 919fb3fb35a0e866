"""The products of public models' layers in training."""

from collections.abc import Collection
from dataclasses import replace
from random import Random

from kgen.cases.case import Case

# Each model's hidden and MLP widths.
WIDTHS = {
    "GPT-2": (768, 3072),
    "Qwen2.5-0.5B": (896, 4864),
    "Qwen3-0.6B": (1024, 3072),
    "Gemma-3-1B": (1152, 6912),
    "GPT-2-large": (1280, 5120),
    "Qwen2.5-1.5B": (1536, 8960),
    "Llama-3.2-1B": (2048, 8192),
    "Gemma-2-2B": (2304, 9216),
    "Qwen3-4B": (2560, 9728),
    "Llama-3.2-3B": (3072, 8192),
    "Qwen2.5-7B": (3584, 18944),
    "Llama-3.1-8B": (4096, 14336),
}
TOKENS = 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576
LAYERS_OF_A_MODEL = 2
# The other ways to call a layer's product: the op, and its bias.
CALLS = {
    "real_addmm_column": ("addmm", "column"),
    "real_addmm_row": ("addmm", "row"),
    "real_addmm_full": ("addmm", "full"),
    "real_linear_gelu": ("linear_gelu_tanh", "column"),
    "real_training": ("linear", "column"),
}


def real_cases(seed: int, suites: Collection[str]) -> list[Case]:
    """Each of CALLS gets the first layer of each model, which `real_layers` has too."""
    random = Random(f"{seed} real layers")
    layers: list[Case] = []
    for widths in [*WIDTHS.values()] * LAYERS_OF_A_MODEL:
        while (layer := draw_layer(random, *widths)) in layers:
            pass
        layers.append(layer)
    cases = [
        replace(product, suite="real_layers", op="mm")
        for layer in layers
        for product in in_training(layer)
    ]
    for suite, (op, bias) in CALLS.items():
        cases += [replace(x, suite=suite, op=op, bias=bias) for x in layers[: len(WIDTHS)]]
    return [replace(case, dtype="bf16") for case in cases if case.suite in suites]


def draw_layer(random: Random, hidden: int, wide: int) -> Case:
    """A forward product. One batch in three has no padding, and so any number of tokens."""
    tokens = random.choice(TOKENS)
    if random.random() < 1 / 3:
        tokens = round(TOKENS[0] * (TOKENS[-1] / TOKENS[0]) ** random.random())
    outputs, inputs = random.choice(((wide, hidden), (hidden, wide), (hidden, hidden)))
    return Case(tokens, outputs, inputs, layout="NT")


def in_training(layer: Case) -> list[Case]:
    """The forward product, the input's gradient and the weight's."""
    tokens, outputs, inputs = layer.m, layer.n, layer.k
    assert inputs
    d_input = Case(tokens, inputs, outputs, layout="NN")
    return [layer, d_input, Case(outputs, inputs, tokens, layout="TN")]
