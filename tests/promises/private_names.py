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
    products, launch_products = [], module._launch_products

    def words(tile):
        return tile.m, tile.n, tile.k, tile.warps, tile.stages, tile.tma, tile.persistent

    def note_schedule(plan, kernels, problem, schedule, *args, **named):
        tail = schedule.tail and words(schedule.tail)
        products.append({"tile": words(schedule.tile), "slices": schedule.slices, "tail": tail})
        launch_products(plan, kernels, problem, schedule, *args, **named)

    class Pretended(module._Machine):
        def gpu(self, function, device):
            return module._Gpu(arch, sms, shared)

        def run(self, *args, **numbers):
            self.plans.clear()
            return super().run(*args, **numbers)

        def launch(self, launch, args, device):
            pass

    changes = {"_machine": Pretended(), "_launch_products": note_schedule}
    changes["_by_torch"] = lambda values: products.append("torch")
    with mock.patch.multiple(module, create=True, **changes):
        call()
    return products
