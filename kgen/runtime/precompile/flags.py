"""The flags that shims have in common

Each is a keyword of `precompile` too. A family of ops may add flags of its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from kgen.runtime.precompile.facts import _ModuleFacts
from kgen.runtime.precompile.gpus import _TARGET_GPUS

_OneOrMore = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class _FlagValues:
    """What was asked for, with the defaults filled in."""

    gpus: Sequence[str]  # Empty for the one in the machine.
    layouts: Sequence[str]
    dtypes: Sequence[str]
    bias_forms: Sequence[str]
    result_is_fp32: bool = False
    fp32: Sequence[str] = ()
    frozen: Sequence[str] = ()
    grads: Sequence[str] = ()  # Empty for inference alone.
    no_bias: bool = False
    deterministic: bool = False
    tf32: bool = False


@dataclasses.dataclass(frozen=True)
class _FlagRule:
    help: str
    choices: Sequence[str] | None = None  # None for a switch.
    default: Sequence[str] = ()


def _flag_rules(facts: _ModuleFacts) -> dict[str, _FlagRule]:
    usual_layout = "NT" if facts.is_like_linear else "NN"
    return {
        "gpu": _FlagRule("default: this machine's", choices=[*_TARGET_GPUS]),
        "layout": _FlagRule(
            f"of A (M, K) and B (K, N); default: {usual_layout}",
            choices=["NN", "NT", "TN", "TT"],
            default=[usual_layout],
        ),
        "dtype": _FlagRule("default: all", choices=facts.dtypes, default=facts.dtypes),
        "bias": _FlagRule(
            "a value for each row, each column or each of the result's; default: all",
            choices=facts.bias_forms,
            default=facts.bias_forms,
        ),
        "out_dtype": _FlagRule("the call sets out_dtype", choices=["fp32"]),
        "fp32": _FlagRule("an argument that is float32", choices=facts.bias_and_inputs),
        "no_bias": _FlagRule("the call has no bias, or beta=0"),
        "backward": _FlagRule("training as well as inference"),
        "deterministic": _FlagRule("under torch.use_deterministic_algorithms(True)"),
        "tf32": _FlagRule("with torch's TF32 setting on"),
        "check": _FlagRule(
            "compile nothing, and exit 1 if a kernel or its launcher is missing"
        ),
        "frozen": _FlagRule(
            "an argument that needs no gradient",
            choices=[*facts.operands, *facts.bias_and_inputs],
        ),
        "grad": _FlagRule(
            "the result's gradient; default: dense and sum",
            choices=facts.grads,
            default=["dense", "sum"],
        ),
    }


def _flags_that_apply(facts: _ModuleFacts) -> list[str]:
    """In the order of --help."""
    names = ["gpu", *facts.flags, "check"]
    if "backward" in names:
        names += ["frozen", "grad"]
    return names


def _checked_flags(facts: _ModuleFacts, **given: Any) -> _FlagValues:
    """Takes the keywords of `precompile`. A wrong one is a ValueError."""
    rules = _flag_rules(facts)
    for name, value in given.items():
        if value and name not in _flags_that_apply(facts):
            raise _does_not_apply(facts, name)

    def chosen(name: str) -> Sequence[str]:
        rule = rules[name]
        return _chosen_values(name, given.get(name), rule.choices or ()) or rule.default

    def is_set(name: str) -> bool:
        return bool(given.get(name))

    grads = chosen("grad")
    return _FlagValues(
        gpus=chosen("gpu"),
        layouts=chosen("layout"),
        dtypes=chosen("dtype"),
        bias_forms=chosen("bias"),
        result_is_fp32="fp32" in chosen("out_dtype"),
        fp32=chosen("fp32"),
        frozen=chosen("frozen"),
        grads=grads if is_set("backward") else (),
        no_bias=is_set("no_bias"),
        deterministic=is_set("deterministic"),
        tf32=is_set("tf32"),
    )


def _does_not_apply(facts: _ModuleFacts, name: str) -> ValueError:
    return ValueError(f"{name} does not apply to {facts.function}")


def _chosen_values(name: str, given: Any, choices: Sequence[str]) -> list[str]:
    values = [str(each) for each in _one_or_more(given)]
    if not set(values) <= set(choices):
        raise ValueError(f"{name} takes {', '.join(choices)}; got {given}")
    return values


def _one_or_more(given: Any) -> list:
    """The keyword of a flag that may be repeated takes one value, or a list of them."""
    if isinstance(given, tuple | list):
        return list(given)
    return [given] if given else []
