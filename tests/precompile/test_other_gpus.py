"""Compiles for each architecture with no GPU, and reads what came out. Nothing here runs."""

import json
import re
import subprocess

import pytest
from shim_modules import spec_of
from shim_probes import (
    compile_every_quantised_tile,
    compile_kernels,
    compile_tunes_first_candidates,
)

# For each architecture: a card, its shared memory, and its tensor cores' instruction.
TARGETS = {
    "sm_80": ("a100", 166912, "mma.sync"),
    "sm_89": ("l4", 101376, "mma.sync"),
    "sm_90": ("h100", 232448, "wgmma.mma_async"),
    "sm_100": ("b200", 232448, "tcgen05.mma"),
    "sm_120": ("rtx5090", 101376, "mma.sync"),
    "gfx942": ("mi300x", 65536, "v_mfma"),
}
FP32_ON_TENSOR_CORES = ("sm_90",)  # As three planes of bfloat16.
LARGE = "8192,8192,4096"
# Each module's shapes, for training and then for decoding, and its other flags.
OWN_KINDS = {
    "linear_cross_entropy_bf16": ("8192,128256,2048", "16,128256,2048", {"no_bias": True}),
    "grouped_mm_bf16": ("8,16384,4096,2048", "64,64,1024,2048", {}),
    "experts_bf16": ("128,8192,768,2048", "128,16,768,2048", {"top": 8}),
    "linear_lora_bf16": ("8192,4096,4096", "16,4096,4096", {"rank": 16, "frozen": "weight"}),
    "linear_int4_lora_bf16": ("8192,4096,4096", "16,4096,4096", {"rank": 12}),
}

# How each architecture's instruction names its operands of int8 or fp8.
EIGHT_BITS = {"int8": r"mma\S*\.s8|kind::i8|v_mfma\S*i8", "fp8": r"mma\S*\.e4m3|kind::f8"}


def has_a_k_loop(kernel):
    """The kernel that sums slices may add an adapter's term, to a block too small for wgmma."""
    multiplies = "tt.dot" in kernel.with_suffix(".ttir").read_text()
    return multiplies and not kernel.stem.endswith("_sum_kernel")


def products(cache, arch):
    """The product kernels in the cache, once every kernel is seen to fit the GPU."""
    kernels = [path for path in cache.glob("*/_*_kernel.json") if "__grp__" not in path.name]
    for path in kernels:
        metadata = json.loads(path.read_text())
        assert str(metadata["target"]["arch"]) == arch.removeprefix("sm_")
        assert metadata["shared"] <= TARGETS[arch][1], path.stem
        assert (metadata.get("tmem_size") or 0) <= 512, path.stem
    found = [path for path in kernels if has_a_k_loop(path)]
    assert found
    return found


def assembly(kernel, arch):
    return kernel.with_suffix(".ptx" if arch.startswith("sm_") else ".amdgcn").read_text()


def spilled_bytes(kernel, arch):
    import triton

    if not arch.startswith("sm_"):
        return int(re.search(r"ScratchSize: (\d+)", assembly(kernel, arch))[1])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", kernel.with_suffix(".cubin")]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@pytest.mark.slow
@pytest.mark.parametrize("arch", TARGETS)
def test_bf16_fits_uses_tensor_cores_and_does_not_spill(apart, cache, arch):
    gpu, _, instruction = TARGETS[arch]
    apart(compile_kernels, "linear_gelu_tanh_bf16", [LARGE, "16,8192,4096"], gpu=gpu)
    for kernel in products(cache, arch):
        assert instruction in assembly(kernel, arch)
        assert spilled_bytes(kernel, arch) == 0


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_on_blackwell_the_planner_takes_pointers_and_tuning_tries_tma(apart, cache, arch):
    planned, *tried = apart(compile_tunes_first_candidates, TARGETS[arch][0])
    assert not planned and any(tried)
    by_tma = ["cp.async.bulk.tensor" in assembly(kernel, arch) for kernel in products(cache, arch)]
    assert sum(by_tma) == sum(tried)


@pytest.mark.slow
@pytest.mark.parametrize("arch", TARGETS)
def test_fp32_fits_and_is_never_tf32(apart, cache, arch):
    gpu, _, instruction = TARGETS[arch]
    apart(compile_kernels, "addmm_fp32", LARGE, gpu=gpu, bias="column")
    for kernel in products(cache, arch):
        code = assembly(kernel, arch)
        assert not re.search(r"mma\S*tf32|v_mfma\S*xf32", code)
        assert instruction in code or arch not in FP32_ON_TENSOR_CORES


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("name", OWN_KINDS)
def test_the_loss_groups_and_adapters_fit_and_use_tensor_cores(apart, cache, name, arch):
    (gpu, _, instruction), (training, decoding, flags) = TARGETS[arch], OWN_KINDS[name]
    apart(compile_kernels, name, training, gpu=gpu, backward=True, grad="dense", **flags)
    apart(compile_kernels, name, decoding, gpu=gpu, **flags)
    kernels = products(cache, arch)
    assert "lora" in name or {x.stem for x in kernels} & {
        "_logits_kernel",
        "_along_k_kernel",
        "_gate_kernel",
    }
    for kernel in kernels:
        assert instruction in assembly(kernel, arch)
    assert [spilled_bytes(kernel, arch) for kernel in kernels] == [0] * len(kernels)


@pytest.mark.slow
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("kind", ["fp8", "int8", "int4"])
def test_every_tile_of_a_quantised_weight_fits_and_uses_tensor_cores(apart, cache, kind, arch):
    gpu, _, instruction = TARGETS[arch]
    tiles = apart(compile_every_quantised_tile, kind, gpu)
    kernels = products(cache, arch)
    assert len(kernels) == tiles + 1 and any(cache.glob("*/_widen_*.json"))
    for kernel in kernels:
        assert instruction in assembly(kernel, arch)
    assert [spilled_bytes(kernel, arch) for kernel in kernels] == [0] * len(kernels)


def multiplies_in_8_bits(kernel, arch, math):
    """gfx942's own fp8 is another format, so Triton widens ours to fp16 there."""
    if (arch, math) == ("gfx942", "fp8"):
        return "v_mfma" in assembly(kernel, arch)
    return re.search(EIGHT_BITS[math], assembly(kernel, arch)) is not None


def with_each_card(names):
    """The A100 has no fp8."""
    pairs = [(name, arch) for name in names for arch in TARGETS]
    return [(name, arch) for name, arch in pairs if not ("fp8" in name and arch == "sm_80")]


@pytest.mark.slow
@pytest.mark.parametrize("math, arch", with_each_card(EIGHT_BITS))
def test_scaled_mm_fits_multiplies_in_8_bits_and_does_not_spill(apart, cache, math, arch):
    apart(compile_kernels, f"scaled_mm_{math}_bf16", LARGE, gpu=TARGETS[arch][0])
    for kernel in products(cache, arch):
        assert multiplies_in_8_bits(kernel, arch, math)
        assert spilled_bytes(kernel, arch) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, arch", with_each_card(["linear_math_int8_bf16", "mlp_math_fp8_bf16"])
)
def test_a_layers_step_in_8_bits_fits_and_its_products_do_not_spill(apart, cache, name, arch):
    training = {"gpu": TARGETS[arch][0], "backward": True, "grad": "dense"}
    apart(compile_kernels, name, "8192,4096,4096", **training)
    math = spec_of(name).math.name
    kernels = [x for x in products(cache, arch) if multiplies_in_8_bits(x, arch, math)]
    assert len(kernels) >= 2 and any(cache.glob("*/_quantise_columns_kernel.json"))
    assert [spilled_bytes(kernel, arch) for kernel in kernels] == [0] * len(kernels)
