"""Compiles each tile that a module's planner may choose for a call, for an H100 and with no GPU."""

import io
import re
from contextlib import redirect_stdout
from typing import NamedTuple
from unittest import mock

from shim_probes import _identity, _never_launching

from kgen.runtime import tools


class Compiled(NamedTuple):
    kernel: str
    tile: str
    given: frozenset  # The arguments that are not None.
    shared: int
    per_sm: int  # How many programs the planner counts on, and how many an SM really holds.
    resident: int
    spills: bool
    serialised: bool  # Whether ptxas runs its wgmma one at a time. Triton hides that warning.


def compile_every_tile(name, program, slices, tf32):
    """Each distinct kernel with a tile that `program(module)` can launch, compiled once."""
    import triton

    with _never_launching(name, "h100") as module, triton.knobs.nvidia.scope():
        triton.knobs.nvidia.dump_ptxas_log = True
        # On so many SMs no product fills a wave, so every tile may be split along K.
        with (
            tools._pretending(module, ("sm_90", 10_000, 232448)),
            tools._replaced(module, allows_tf32=lambda: tf32),
        ):
            return [_compile(*kernel) for kernel in _kernels(module, program, slices)]


def _kernels(module, program, slices):
    """Runs the program once for each schedule that is on offer, wherever a product can take it."""
    found, offered, wanted, per_sm = {}, {}, None, {}

    def note(source, target, options):
        if "TILE" in source.fn.arg_names:
            found[_identity(source, target, options)] = source, target, options, per_sm
        return source

    def choose(product, planned):
        choices = {}
        for schedule in product.problem.schedules(product.problem.trusted(product.tiles)):
            if schedule.slices == 1 or slices:
                choice = schedule.tile._replace(stages=0), schedule.slices > 1
                choices.setdefault(choice, schedule)
        offered.update(choices)
        per_sm.update(
            {_sizes(x.tile, x.tile.warps, x.tile.stages): x.tile.per_sm for x in choices.values()}
        )
        # Otherwise a quantised weight is widened, so that the plain product's tiles are seen.
        is_quantised = hasattr(product.problem, "weight_bytes")
        return choices.get(wanted, None if is_quantised else next(iter(choices.values())))

    def run():
        with tools._choosing(module, choose):
            program(module)

    with mock.patch("triton.compiler.compile", note):
        run()
        for wanted in list(offered):  # noqa: B007
            run()
    return found.values()


def _sizes(tile, warps, stages):
    sizes = tile.m, tile.n, tile.k, tile.tma, tile.persistent
    return *(getattr(size, "value", size) for size in sizes), warps, stages


def _compile(source, target, options, per_sm):
    import triton

    with redirect_stdout(log := io.StringIO()):
        kernel = triton.compile(source, target, options)
    constants = {source.fn.arg_names[at[0]]: x for at, x in source.constants.items() if not at[1:]}
    registers = -(-int(re.search(r"Used (\d+) registers", log.getvalue())[1]) // 8) * 8
    by_registers = 65536 // (registers * 32 * options["num_warps"])
    return Compiled(
        source.name,
        " ".join(f"{name}={x.value}" for name, x in constants["TILE"]._asdict().items()),
        frozenset(name for name in source.fn.arg_names if constants.get(name, 0) is not None),
        kernel.metadata.shared,
        per_sm[_sizes(constants["TILE"], options["num_warps"], options["num_stages"])],
        min(by_registers, 233472 // (kernel.metadata.shared + 1024)),
        re.search(r"(\d+) bytes spill stores", log.getvalue())[1] != "0",
        "are serialized" in log.getvalue(),
    )
