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
    runtime = getattr(module, "_rt", module)
    products, launch_products = [], getattr(runtime, "_launch_products", None)

    def words(tile):
        return tile.m, tile.n, tile.k, tile.warps, tile.stages, tile.tma, tile.persistent

    def grouped_words(launch, args):
        named = dict(zip(launch.kernel.arg_names, args, strict=True))
        m, n, k, persistent = (field.value for field in named["TILE"][:4])
        warps, stages = launch.options["num_warps"], launch.options["num_stages"]
        return m, n, k, warps, stages, hasattr(named["right"], "block_shape"), persistent

    def note_schedule(plan, kernels, problem, schedule, *args, **named):
        tail = schedule.tail and words(schedule.tail)
        products.append({"tile": words(schedule.tile), "slices": schedule.slices, "tail": tail})
        launch_products(plan, kernels, problem, schedule, *args, **named)

    def note_torch(values):
        products.append("torch")

    class Pretended(runtime._Machine):
        def gpu(self, function, device):
            return runtime._Gpu(arch, sms, shared)

        def run(self, *args, **numbers):
            self.plans.clear()
            return super().run(*args, **numbers)

        def launch(self, launch, args, device):
            if launch.kernel is getattr(module, "_grouped_kernel", None):
                products.append({"tile": grouped_words(launch, args), "slices": 1, "tail": None})

    changes = {"_machine": Pretended(), "_launch_products": note_schedule}
    with (
        mock.patch.multiple(runtime, create=True, **changes),
        mock.patch.object(module, "_by_torch", note_torch, create=True),
    ):
        call()
    return products
