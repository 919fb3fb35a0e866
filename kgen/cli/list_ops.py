"""The `kgen list` command."""

import click

from kgen.epilogue import LANGUAGE
from kgen.spec.flags import accepted_flags, make_spec
from kgen.spec.interface import signature, usage
from kgen.spec.ops import OPS, Op
from kgen.spec.variant import ACTIVATIONS, DTYPES, MATHS, Spec

FLAGS = f"""\
Every op also takes --dtype, --no-backward, --cpu torch, --shared, --no-shim and --name.
  --dtype       {", ".join(DTYPES)}, or any for a module that takes all three
  --activation  {", ".join(ACTIVATIONS)}
  --math        {", ".join(MATHS)}; scaled_mm needs it
  --bias        row     Mx1  (M, 1)        one value for each row
                column  1xN  (N,), (1, N)  one value for each column, as in nn.Linear
                full    MxN  (M, N)        one value for each element
                any          all three, chosen on each call"""


@click.command("list")
def list_ops() -> None:
    """Show the ops, their flags and signatures, and the epilogue language."""
    language = f"The language of --epilogue:\n{LANGUAGE.rstrip()}"
    click.echo("\n\n".join([*map(_describe, OPS.values()), FLAGS, language]))


def _describe(op: Op) -> str:
    spec = _example(op)
    rows = {
        "equals": op.equals.removesuffix(","),
        "signature": signature(spec),
        "usage": usage(spec),
        "layer": spec.layer,
        "flags": " ".join(accepted_flags(op)),
    }
    return "\n".join([op.name, *(f"  {key:<10} {value}" for key, value in rows.items() if value)])


def _example(op: Op) -> Spec:
    if op.takes_8_bits:
        return make_spec(op.name, math=MATHS[0])
    if op.product or op.expression:
        return make_spec(op.name)
    return make_spec(op.name, name="NAME", expression="x * y", inputs=["y:row"])
