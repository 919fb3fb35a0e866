"""The only file of these tests that steers a generated module. It uses kgen's tools."""

from unittest import mock

import torch

from kgen.runtime import tools


def products_of(module, call, *, arch, sms, shared):
    """Runs `call()` on a pretended GPU with launches switched off, and says how each product runs.

    There is one item for each product, in any order: "torch" where torch's own product runs, or
    else a dict of `tile`, `slices` and `tail`. `slices` is 1 where K is not split. `tail` is the
    narrower tile of the last wave, or None. A tile is (m, n, k, warps, stages, tma, persistent).
    """
    products = []

    def words(tile):
        return tile.m, tile.n, tile.k, tile.warps, tile.stages, tile.tma, tile.persistent

    def note_schedule(product, schedule):
        if schedule:
            tail = schedule.tail and words(schedule.tail)
            products.append({"tile": words(schedule.tile), "slices": schedule.slices, "tail": tail})
        return schedule

    def note_torch(*args, **options):
        products.append("torch")

    with (
        tools._pretending(module, (arch, sms, shared)),
        tools._choosing(module, note_schedule),
        tools._recording(module, lambda *launch: None, run=False),
        tools._replaced(module, plans=_Forgetful()),
        mock.patch.multiple(torch, addmm=note_torch, baddbmm=note_torch),
    ):
        call()
    return products


class _Forgetful(dict):
    """Keeps no plan, so that a product that runs twice is seen twice."""

    def get(self, key):
        return None
