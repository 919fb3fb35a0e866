"""The command that would make a row faster, if any would."""

from kgen.scan.rows import Row
from kgen.spec.flags import canonical_command, parse_command
from kgen.spec.ops import OPS

LOSSES = {
    "loss": "linear_cross_entropy",
    "scaled loss": "linear_cross_entropy --name scaled_loss --epilogue 'scale * x' "
    "--input scale:scalar",
    "capped loss": "linear_cross_entropy --name capped_loss --epilogue 'cap * tanh(x / cap)' "
    "--input cap:scalar",
}
RESIDUAL = "--name {op}_residual --epilogue 'x + skip' --input skip:full"
ALIGNED = 8  # So many values in half precision are the 16 bytes that cuBLAS wants.


def command_for(row: Row) -> str | None:
    words = _fused(row) or _plain(row)
    return words and canonical_command(parse_command(f"{words} --dtype {row.dtype}"))


def _alone(row: Row) -> str:
    op, bias = row.product.op, row.product.bias
    if OPS[op].takes_8_bits:
        return f"{op} --math {row.product.math}"
    return f"{op} --bias {bias}" if OPS[op].scaled else op


def _fused(row: Row) -> str | None:
    op, fusion = row.product.op, row.fusion
    is_layer = op in ("linear", "mm", "addmm") and row.product.bias in ("none", "column")
    if not fusion or op == "grouped_mm":
        return None
    if fusion in LOSSES:
        return LOSSES[fusion] if is_layer else None
    if fusion == "residual":
        return f"{_alone(row)} {RESIDUAL.format(op=op)}"
    if fusion.endswith(" gate"):
        op = "swiglu" if row.product.bias == "none" else "mlp"  # Only that one takes biases.
        return f"{op} --activation {fusion.removesuffix(' gate')}" if is_layer else None
    return f"{_alone(row)} --activation {fusion}"


def _plain(row: Row) -> str | None:
    """A plain product gains only where torch has no fast kernel for it."""
    product = row.product
    is_unaligned = min(product.n, product.k) >= ALIGNED and (product.n | product.k) % ALIGNED != 0
    is_slow = row.dtype == "fp32" or product.bias in ("row", "full") or is_unaligned
    return _alone(row) if is_slow or product.op in ("grouped_mm", "scaled_mm") else None
