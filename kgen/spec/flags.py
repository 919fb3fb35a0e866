"""From the flags of `kgen emit` to a Spec, and back."""

import difflib
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import click

from kgen.epilogue import derive_epilogue
from kgen.errors import UsageError
from kgen.spec.names import check_module_name, check_public_names
from kgen.spec.ops import OPS, Op
from kgen.spec.variant import ACTIVATIONS, BIAS_SHAPES, DTYPES, MATHS, Spec
from kgen.spec.weights import WEIGHTS

BIAS_ALIASES = {"mx1": "row", "1xn": "column", "mxn": "full"}
_TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()} | {"half": "fp16", "float": "fp32"}
DTYPE_ALIASES = _TORCH_DTYPES | {f"torch.{name}": dtype for name, dtype in _TORCH_DTYPES.items()}

# The command line and the headers share these, so a header can hold nothing else.
SPEC_PARAMETERS: list[click.Parameter] = [
    click.Argument(["op"]),
    click.Option(
        ["--bias"],
        metavar="FORM",
        help="The bias to be fast for: row (M, 1), column (N,) as in nn.Linear, full (M, N), "
        "or any (default).",
    ),
    click.Option(
        ["--dtype"],
        metavar="DTYPE",
        default="bf16",
        help="bf16 (default), fp16, fp32, or any for all three.",
    ),
    click.Option(["--activation"], metavar="NAME", help=f"One of {', '.join(ACTIVATIONS)}."),
    click.Option(
        ["--weights"],
        metavar="KIND",
        help=f"For linear, mlp and qkv: quantised weights. One of {', '.join(WEIGHTS)}.",
    ),
    click.Option(["--lora"], is_flag=True, help="Add the terms of low-rank adapters."),
    click.Option(
        ["--math"],
        metavar="KIND",
        help=f"For scaled_mm, linear, mlp and qkv: multiply in {' or '.join(MATHS)}.",
    ),
    click.Option(["--backward/--no-backward"], default=True, help="Include autograd (default)."),
    click.Option(
        ["--batch-invariant"],
        is_flag=True,
        help="Give a row the same bits whatever other rows are in the call.",
    ),
    click.Option(
        ["--epilogue", "expression"],
        metavar="EXPR",
        help="An expression of x to fuse; `kgen list` shows the language.",
    ),
    click.Option(
        ["--input", "inputs"],
        metavar="NAME:FORM",
        multiple=True,
        help="An input of EXPR: row (M, 1), column (N,), full (M, N) or scalar. Repeatable.",
    ),
    click.Option(
        ["--cpu"],
        metavar="torch",
        help="Run CPU tensors through plain torch ops. Without it they are refused.",
    ),
    click.Option(
        ["--shared"],
        is_flag=True,
        help="Keep what modules have in common in _kgen_runtime.py and _kgen_precompile.py.",
    ),
    click.Option(["--shim/--no-shim"], default=True, help="Write the precompile shim (default)."),
    click.Option(["--name"], metavar="NAME", help="The name of the file and of its function."),
]


def accepted_flags(op: Op) -> list[str]:
    """The flags that make sense for an op, beyond those that every op takes."""
    if op.own_kind:
        return list(op.flags)
    open_epilogue = op.expression is None
    accepted = {
        "--bias": op.bias is not None and not op.takes_8_bits,
        "--activation": op.gated or (op.product and open_epilogue),
        "--batch-invariant": op.product and not op.takes_8_bits,
        "--epilogue": open_epilogue,
        "--input": open_epilogue,
        "--weights": op.name == "linear",
        "--lora": op.name == "linear",
        "--math": op.name == "linear" or op.takes_8_bits,
    }
    return [flag for flag, makes_sense in accepted.items() if makes_sense]


def make_spec(
    op: str,
    *,
    bias: str | None = None,
    dtype: str = "bf16",
    activation: str | None = None,
    backward: bool = True,
    batch_invariant: bool = False,
    expression: str | None = None,
    inputs: Sequence[str] = (),
    name: str | None = None,
    cpu: str | None = None,
    shared: bool = False,
    shim: bool = True,
    weights: str | None = None,
    lora: bool = False,
    math: str | None = None,
) -> Spec:
    """Validates the flags. Every spelling of one variant gives the same Spec."""
    chosen = OPS[_choose("OP", op, OPS)]
    given = {
        "--bias": bias is not None,
        "--activation": activation is not None,
        "--batch-invariant": batch_invariant,
        "--epilogue": expression is not None,
        "--input": bool(inputs),
        "--name": name is not None,
        "--weights": weights is not None,
        "--lora": lora,
        "--math": math is not None,
    }
    _check_combination(chosen, [flag for flag, is_given in given.items() if is_given])
    if name is not None:
        check_module_name(name)
    if activation is not None:
        activation = _choose("--activation", activation, ACTIVATIONS)
    if chosen.gated and activation == "silu":  # The gate's own.
        activation = None
    spec = Spec(
        chosen if weights is None or chosen.is_block else replace(chosen, family="quantised"),
        bias=_choose_bias(chosen, bias),
        dtype=_choose("--dtype", dtype, [*DTYPES, "any"], DTYPE_ALIASES),
        activation=activation,
        backward=backward,
        batch_invariant=batch_invariant,
        custom_name=name,
        cpu=None if cpu is None else _choose("--cpu", cpu, ["torch"]),
        shared=shared,
        shim=shim,
        lora=lora,
        weights=None if weights is None else WEIGHTS[_choose("--weights", weights, WEIGHTS)],
        math=None if math is None else WEIGHTS[_choose("--math", math, MATHS)],
    )
    _check_math(spec)
    if expression is not None:
        epilogue = derive_epilogue(expression, tuple(inputs))
        inputs = tuple(f"{item.name}:{item.form}" for item in epilogue.inputs)
        if chosen.own_kind and epilogue.tensors:
            name, form = epilogue.tensors[0].name, epilogue.tensors[0].form
            raise UsageError(f"--input {name}:{form}: {chosen.name} takes only scalar inputs.")
        spec = replace(spec, expression=epilogue.text, inputs=inputs)
    check_public_names(spec)
    return spec


def parse_command(command: str) -> Spec:
    """Reads "addmm --bias row", with or without a leading "kgen emit". Nothing is executed."""
    parser = click.Command("emit", params=SPEC_PARAMETERS, add_help_option=False)
    try:
        words = shlex.split(command.removeprefix("kgen emit "))
        flags = parser.make_context("kgen emit", words).params
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None
    return make_spec(**flags)


def canonical_command(spec: Spec) -> str:
    """The command that emits this Spec, tuning apart. It spells out --bias and --dtype."""
    words = ["kgen emit", spec.op.name]
    if spec.op.scaled:
        words.append(f"--bias {spec.bias}")
    if spec.weights:
        words.append(f"--weights {spec.weights.name}")
    if spec.lora:
        words.append("--lora")
    if spec.math:
        words.append(f"--math {spec.math.name}")
    words.append(f"--dtype {spec.dtype}")
    if spec.activation:
        words.append(f"--activation {spec.activation}")
    if not spec.backward:
        words.append("--no-backward")
    if spec.batch_invariant:
        words.append("--batch-invariant")
    if spec.expression:
        words.append(f'--epilogue "{spec.expression}"')
    for name, _, form in (item.partition(":") for item in spec.inputs):
        # Python would take `encoding:full` in a file's first line for the file's encoding.
        quoted = f'"{name}"' if name.endswith("coding") else name
        words.append(f"--input {quoted}:{form}")
    if spec.custom_name:
        words.append(f"--name {spec.custom_name}")
    if spec.cpu:
        words.append(f"--cpu {spec.cpu}")
    if spec.shared:
        words.append("--shared")
    if not spec.shim:
        words.append("--no-shim")
    return " ".join(words)


def _check_combination(op: Op, given: list[str]) -> None:
    for flag in given:
        if flag != "--name" and flag not in accepted_flags(op):
            others = ", ".join(
                other.name for other in OPS.values() if flag in accepted_flags(other)
            )
            raise UsageError(f"{op.name} takes no {flag}. Leave it out, or emit one of: {others}.")
    if "--activation" in given and "--epilogue" in given:
        raise UsageError(
            "--activation and --epilogue exclude each other. Call the activation in the "
            'expression, as in --epilogue "gelu(x) + skip".'
        )
    for flag in ("--weights", "--lora", "--math") if "--batch-invariant" in given else ():
        if flag in given:
            raise UsageError(
                f"{flag} and --batch-invariant exclude each other: the number of rows decides "
                "how such a product is rounded and summed. Leave one out."
            )
    if "--epilogue" not in given and not (op.product or op.expression):
        raise UsageError(
            f"{op.name} needs --epilogue and --name, as in: "
            f'kgen emit {op.name} --name gate --epilogue "relu(x * y)" --input y:row'
        )
    if "--input" in given and "--epilogue" not in given:
        raise UsageError("--input needs an --epilogue that uses it.")
    if "--epilogue" in given and "--name" not in given:
        raise UsageError("--epilogue needs --name, which names the file and its function.")


def _check_math(spec: Spec) -> None:
    if spec.op.takes_8_bits and spec.math is None:
        raise UsageError(f"{spec.op.name} needs its operands' format: --math int8 or --math fp8.")
    if spec.op.takes_8_bits and spec.dtype == "any":
        raise UsageError(
            f"{spec.op.name} takes no --dtype any, since its operands cannot tell the result's. "
            f"Choose one of {', '.join(DTYPES)}."
        )
    if spec.math and spec.weights and spec.weights != spec.math:
        raise UsageError(
            f"--math {spec.math.name} multiplies wide weights or --weights {spec.math.name}, "
            f"not --weights {spec.weights.name}. Leave one out, or make them the same."
        )


def _choose_bias(op: Op, bias: str | None) -> str | None:
    if op.bias is None:
        return None
    if bias is None:
        return "any" if op.scaled else "column"
    form = _choose("--bias", bias, [*BIAS_SHAPES, "any"], BIAS_ALIASES)
    if not op.scaled and form != "column":
        raise UsageError(
            f"{op.name}'s bias has shape (N,), which is --bias column. Leave the flag out, "
            f"or use `kgen emit addmm --bias {form}`."
        )
    return form


def _choose(
    flag: str, value: str, choices: Collection[str], aliases: Mapping[str, str] | None = None
) -> str:
    spellings = {choice: choice for choice in choices} | dict(aliases or {})
    if value.lower() in spellings:
        return spellings[value.lower()]
    listed = ", ".join(f"{choice} {BIAS_SHAPES.get(choice, '')}".strip() for choice in choices)
    close = difflib.get_close_matches(value.lower(), choices, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UsageError(f"{flag} is one of {listed}; got {value!r}.{hint}")
