"""The products of public models' layers in training."""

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
