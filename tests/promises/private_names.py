"""The only file of these tests that knows a generated module's private names.

When the templates change, change this file and no other in this folder.
"""

from unittest import mock


def products_of(module, call, *, arch, sms, shared):
    """Runs `call()` on a pretended GPU with launches switched off, and says how each product runs.

    There is one item for each product, in any order: "torch" where torch's own product runs, or
    else a dict of `tile`, `slices` and `tail`. `slices` is 1 where K is not split. `tail` is the
    narrower tile of the last wave, or None. A tile is (m, n, k, warps, stages, tma, persistent).
    """
    products, choose = [], module._choose

    def words(tile):
        return tile.m, tile.n, tile.k, tile.warps, tile.stages, tile.tma, tile.persistent

    def note_schedule(*args):
        schedule = choose(*args)
        slices = getattr(schedule, "slices", 1)
        tail = words(schedule.tail) if schedule.tail and slices == 1 else None
        products.append({"tile": words(schedule.tile), "slices": slices, "tail": tail})
        return schedule

    def plan_afresh(make_plan, tensors, *options):
        plan = make_plan(*tensors, *options)
        if getattr(plan, "by_torch", False):
            products.append("torch")
        return plan

    gpu = module._Gpu(arch, sms, shared)
    with (
        mock.patch.multiple(
            module, _gpu=lambda device: gpu, _choose=note_schedule, _planned=plan_afresh
        ),
        mock.patch.object(module._Launch, "__call__", lambda *values: None),
    ):
        call()
    return products
