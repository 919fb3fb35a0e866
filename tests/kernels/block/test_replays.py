"""A block's op launches again from what it recorded at the same addresses."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from blocks import BF16, mlp_arguments, step, vectors
from support import load

from kgen.runtime import tools
from kgen.runtime.launch.replays import _call_in_c, _can_replay


@pytest.mark.skipif(not _can_replay("sm_90"), reason="this Triton's launcher is not known")
def test_the_recorded_call_is_the_one_that_triton_makes():
    driver, made = pytest.importorskip("triton.backends.nvidia.driver"), []
    launcher = object.__new__(driver.CudaLauncher)
    sizes = "global_scratch_size global_scratch_align profile_scratch_size profile_scratch_align"
    others = "num_ctas launch_cooperative_grid launch_pdl arg_annotations kernel_signature"
    vars(launcher).update(dict.fromkeys(f"{sizes} {others}".split(), 0))
    signature = {"x": "tensordesc<bf16[8, 8]>", "n": "i32"}
    launcher.launch = driver.wrap_handle_tensordesc(lambda *x: made.append(x), signature, None)
    options = {"padding": "zero", "round_f32_to_tf32": False}
    descriptor = SimpleNamespace(base=64, shape=(8, 8), strides=(8, 1), **options)
    arguments = 3, 1, 1, 0, "function", "metadata", None, None, None, descriptor, 5

    function, recorded = _call_in_c(launcher, arguments)
    assert not made
    function(*recorded)
    launcher(*arguments)
    assert made[0] == made[1]


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.25])  # It puts calls of torch among the launches.
def test_a_replay_reads_the_new_values_and_numbers(dropout):
    module = load("mlp --lora")
    given = mlp_arguments((200,), 128, 256, bias=True, ranks=(8, 8, 8))
    given |= vectors(128, BF16, "norm_weight") | {"dropout": dropout}
    upstream = step(module.mlp_lora, given)[1]

    def results(eps):
        found = step(module.mlp_lora, given | {"eps": eps}, upstream)[0]
        return {name: x.cpu() for name, x in found.items()}

    with tools._planning_afresh(module):
        for eps in [1e-6] * 5 + [1.0]:
            given["input"].normal_()
            found = results(eps)
            with (
                tools._recording(module, lambda *_: None, run=True),
                tools._planning_afresh(module),
            ):
                torch.testing.assert_close(found, results(eps), rtol=0, atol=0)
        plans = tools._machine_of(module).plans.values()
        replays = [plan.replays for plan in plans if getattr(plan, "replays", None)]
        assert len(replays) == 2 and all(any(each.calls.values()) for each in replays)
        weight = weakref.ref(given.pop("down_weight").untyped_storage())
        assert weight() is None


@pytest.mark.gpu
def test_a_replay_casts_the_weights_as_they_are_now():
    module, given = load("mlp"), mlp_arguments((200,), 128, 256, torch.float32, bias=True)
    given |= vectors(128, torch.float32, "norm_weight") | {"residual": given["input"]}
    upstream = [torch.ones_like(given["input"])]

    @torch.autocast("cuda", BF16)
    def results():
        return {name: x.cpu() for name, x in step(module.mlp, given, upstream)[0].items()}

    with tools._planning_afresh(module):
        for _ in range(5):
            given["up_weight"].normal_()
            found = results()
            with (
                tools._recording(module, lambda *_: None, run=True),
                tools._planning_afresh(module),
            ):
                torch.testing.assert_close(found, results(), rtol=0, atol=0)
        plans = tools._machine_of(module).plans.values()
        replays = [plan.replays for plan in plans if getattr(plan, "replays", None)]
        assert len(replays) == 2 and all(any(each.calls.values()) for each in replays)
