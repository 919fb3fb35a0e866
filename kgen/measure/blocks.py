"""How bench calls the ops of a block: as a Llama does, on one sequence."""

import math

from kgen.cases.jobs import Job

TABLES = "cos", "sin"
_QUERIES_FOR_A_KEY = 4


def head_dim(job: Job) -> int:
    return math.gcd(job.case.n, 128)


def key_rows(job: Job) -> int:
    """The height of the weights of k and of v."""
    is_grouped = job.case.n % (_QUERIES_FOR_A_KEY * head_dim(job)) == 0
    return job.case.n // _QUERIES_FOR_A_KEY if is_grouped else job.case.n


def operand_axes(job: Job) -> dict[str, str]:
    if job.spec.op.name == "mlp":
        layers, found = {"gate": "nk", "up": "nk", "down": "kn"}, {"input": "mk", "residual": "mk"}
    else:
        layers, found = {"q": "nk", "k": "vk", "v": "vk"}, {"input": "1mk"}
        found |= dict.fromkeys(TABLES, "1md")
    for name, axes in layers.items():
        found[f"{name}_weight"] = axes
        if job.spec.lora:
            found |= {f"{name}_lora_a": f"r{axes[1]}", f"{name}_lora_b": f"{axes[0]}r"}
    return found | {"norm_weight": "k"}


def result_axes(job: Job) -> str:
    """For qkv they are those of q, with its heads side by side."""
    return "mk" if job.spec.op.name == "mlp" else "mn"


def weight_rows(job: Job) -> int:
    """Of all weights together, each taken as K wide."""
    return 3 * job.case.n if job.spec.op.name == "mlp" else job.case.n + 2 * key_rows(job)
