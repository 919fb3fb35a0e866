"""grouped_mm gives torch's values in both forms, and stays inside its tensors."""

import pytest
import torch
import torch.nn.functional as F
from groups import assert_right, function_of, grouped_by_torch, grouped_inputs, offsets, step
from paths import GROUPED, launches, pretending
from support import DEVICE, DTYPES, ON_GPU, load, randn, slow, tf32_allowed
from torch.utils.flop_counter import FlopCounterMode

BF16, FP16, FP32 = DTYPES.values()
PLAIN, ANY_DTYPE = "grouped_mm", "grouped_mm --dtype any"
FORMS = pytest.mark.parametrize("along_k", [False, True], ids=["rows", "along K"])
UNEVEN = [0, 1, 70, 0, 0, 13, 130, 0]


def check(inputs, **options):
    command = PLAIN if inputs["mat_a"].dtype == BF16 else ANY_DTYPE
    return assert_right(function_of(command), grouped_by_torch, inputs, **options)


@FORMS
@pytest.mark.parametrize("dtype", [BF16, *slow(FP16, FP32)], ids=str)
def test_groups_that_are_empty_of_one_row_or_of_any_size(dtype, along_k):
    check(grouped_inputs(UNEVEN, dtype=dtype, along_k=along_k))


@FORMS
def test_rows_past_the_last_group_are_zeros_and_are_never_read(along_k):
    inputs = grouped_inputs([3, 0, 20], along_k=along_k, spare=150)
    (inputs["mat_a"].T if along_k else inputs["mat_a"])[23:] = torch.nan
    found = check(inputs)
    assert all(x.isfinite().all() for x in found.values())
    assert not found["result" if along_k else "mat_b"][1].any()


@FORMS
def test_a_nan_stays_in_its_group(along_k):
    inputs = grouped_inputs([5, 9, 30], along_k=along_k)
    (inputs["mat_a"].T if along_k else inputs["mat_a"])[5] = torch.nan
    assert check(inputs)["result"][0].isfinite().all()


@FORMS
@pytest.mark.parametrize(
    "ends, meant",
    [
        ([30, 10, 35], [30, 30, 35]),
        ([-5, 2**31 - 1, 7], [0, 40, 40]),
        *slow(([-(2**31), -1, -9], [0, 0, 0]), ([41, 0, 40], [40, 40, 40])),
    ],
)
def test_offsets_that_fall_or_pass_the_end(ends, meant, along_k):
    """NaN lies all round the operands, so a stray read would show."""
    inputs = grouped_inputs([10, 10, 20], along_k=along_k)
    for name in ("mat_a", "mat_b"):
        x = inputs[name].T if along_k and name == "mat_a" else inputs[name]
        x = F.pad(x, (8, 8, 64, 64), value=torch.nan)[..., 64:-64, 8:-8]
        inputs[name] = x.T if along_k and name == "mat_a" else x
    wanted = check(inputs | {"offs": inputs["offs"].new_tensor(meant)})
    found = step(function_of(PLAIN), inputs | {"offs": inputs["offs"].new_tensor(ends)})
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.slow
@FORMS
def test_more_groups_than_the_table_reads_at_once(along_k):
    inputs = grouped_inputs([0] * 120 + [2, 1, 0, 3] * 3, n=8, k=8, along_k=along_k)
    check(inputs, frozen=["mat_a", "mat_b"])


@FORMS
@pytest.mark.parametrize("layout", ["transposed", "unaligned", *slow("stepped", "expanded")])
def test_any_strides(layout, along_k):
    def laid_out(x):
        return {
            "transposed": x.mT.contiguous().mT if x.is_contiguous() else x.contiguous(),
            "unaligned": F.pad(x, (1, 2))[..., 1:-2],
            "stepped": x.repeat_interleave(2, -1)[..., ::2],
            "expanded": x[:1].expand(x.shape),
        }[layout]

    inputs = grouped_inputs([9, 0, 31], along_k=along_k)
    inputs |= {name: laid_out(inputs[name]) for name in ("mat_a", "mat_b")}
    check(inputs | {"offs": inputs["offs"].repeat_interleave(2)[1::2]})


@FORMS
@pytest.mark.parametrize(
    "sizes, n, k",
    [([0, 0], 8, 8), ([3, 4], 8, 0), *slow(([3, 4], 0, 8), ([1], 1, 1), ([7, 9], 13, 67))],
)
def test_odd_and_empty_sizes(sizes, n, k, along_k):
    check(grouped_inputs(sizes, n, k, along_k=along_k))


def test_with_no_group_every_row_is_zeros():
    inputs = grouped_inputs([], spare=5)
    assert torch.equal(function_of(PLAIN)(**inputs), inputs["mat_a"].new_zeros(5, 40))


@FORMS
def test_a_float32_result(along_k):
    inputs = grouped_inputs([9, 31], along_k=along_k, spare=3)
    assert check(inputs, out_dtype=FP32)["result"].dtype == FP32


def test_the_gradient_of_a_sum_and_of_a_transposed_weight():
    inputs = grouped_inputs([9, 31])
    inputs["mat_b"] = randn(2, 40, 24).mT
    found = check(inputs, grad=torch.ones((), dtype=BF16, device=DEVICE).expand(40, 40))
    assert found["mat_b"].stride() == inputs["mat_b"].stride()


@pytest.mark.parametrize("frozen, products", [(["mat_a"], 2), (["mat_b"], 2), ([], 3)])
def test_only_the_wanted_gradients_are_computed_and_counted(frozen, products):
    with launches(load(PLAIN)) as launched, FlopCounterMode(display=False) as counter:
        step(function_of(PLAIN), grouped_inputs([9, 7]), frozen=frozen)
    assert sum(launch.kernel == GROUPED for launch in launched) == products
    assert counter.get_total_flops() == products * 2 * 16 * 40 * 24


@pytest.mark.slow
def test_a_second_derivative():
    def slope(function):
        def inner(mat_a, mat_b, offs):
            out = function(mat_a, mat_b, offs=offs)
            return torch.autograd.grad(out.square().sum(), mat_b, create_graph=True)[0]

        return inner

    inputs = grouped_inputs([9, 7], 8, 8, FP32)
    assert_right(slope(function_of(ANY_DTYPE)), slope(grouped_by_torch), inputs)


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("mat_a", lambda x: x[None], r"must be \(T, K\) and \(G, K, N\), or"),
        ("mat_a", lambda x: x[:, 1:], r"got \(16, 23\) and \(2, 24, 40\)"),
        ("mat_a", lambda x: x.half(), "mat_a must be .*--dtype any"),
        ("mat_b", lambda x: x.float(), "mat_b must be torch.bfloat16"),
        ("offs", lambda x: x.long(), "offs must be torch.int32"),
        ("offs", lambda x: x[1:], r"offs must be \(G,\)"),
        ("offs", lambda x: x.to("meta"), "offs must be on"),
        ("offs", lambda x: None, "offs must be a dense Tensor"),
        ("out_dtype", lambda _: FP16, "must be mat_a's dtype or float32"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(name, change, message):
    inputs = grouped_inputs([9, 7])
    with launches(load(PLAIN)) as launched, pytest.raises((RuntimeError, TypeError), match=message):
        function_of(PLAIN)(**inputs | {name: change(inputs.get(name))})
    assert not launched


@FORMS
def test_cpu_tensors_go_to_torch_where_that_was_asked_for(along_k):
    command = "grouped_mm --cpu torch --no-backward"
    inputs = {n: x.cpu() for n, x in grouped_inputs([9, 0, 7], along_k=along_k, spare=2).items()}
    with launches(load(command)) as launched:
        assert torch.equal(function_of(command)(**inputs), grouped_by_torch(**inputs))
    assert not launched


def test_autocast_casts_float32_parameters():
    inputs = grouped_inputs([9, 7])
    with torch.autocast(DEVICE, BF16):
        found = step(function_of(PLAIN), inputs, change=torch.Tensor.float)
    assert [x.dtype for x in found.values()] == [BF16, FP32, FP32]
    wanted = step(function_of(PLAIN), inputs)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_dtype=False)


@pytest.mark.slow
@FORMS
def test_torch_compile_takes_one_graph_for_any_routing(along_k):
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(function_of(PLAIN), fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in ([9, 0, 7], [1, 30, 2]):
            assert_right(compiled, grouped_by_torch, grouped_inputs(sizes, along_k=along_k))


@pytest.mark.slow
@FORMS
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_gpu_without_tma(dtype, along_k):
    module, inputs = load(ANY_DTYPE), grouped_inputs(UNEVEN, dtype=dtype, along_k=along_k)
    with pretending(module, arch="plain"), launches(module) as launched:
        assert_right(module.grouped_mm, grouped_by_torch, inputs)
    assert not any(launch.by_tma for launch in launched)


@pytest.mark.gpu
@FORMS
@pytest.mark.parametrize("scale", [1, 8, 64])
def test_large_groups_equal_torchs_own(scale, along_k):
    sizes = [8 * scale * size for size in (3, 0, 1, 11, 2, 7)]
    inputs = grouped_inputs(sizes, 1032, 520, along_k=along_k)
    theirs = F.grouped_mm(inputs["mat_a"], inputs["mat_b"], offs=inputs["offs"])
    torch.testing.assert_close(check(inputs)["result"], theirs, rtol=2**-7, atol=1e-2)


@pytest.mark.gpu
def test_tf32_is_used_only_where_torch_uses_it():
    inputs = grouped_inputs([100, 300], 256, 256, FP32)
    exact = check(inputs)["result"]
    with tf32_allowed():
        assert not torch.equal(check(inputs)["result"], exact)


@pytest.mark.gpu
@FORMS
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_cuda_graph_replays_with_new_groups(dtype, along_k):
    inputs = grouped_inputs([100, 300, 50], 128, 64, dtype, along_k)
    function, graph = function_of(ANY_DTYPE), torch.cuda.CUDAGraph()
    grad = torch.ones_like(step(function, inputs)["result"])
    with torch.cuda.graph(graph):
        found = step(function, inputs, grad)
    for sizes in ([0, 1, 449], [20, 20, 20]):
        inputs["offs"].copy_(offsets(sizes))
        graph.replay()
        wanted = assert_right(function, grouped_by_torch, inputs, grad)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("n, k", [(1, 64), (64, 1)])
def test_a_single_column_whose_stride_is_a_whole_matrix(n, k):
    a, b = randn(k, 1024) if k == 1 else randn(1024, k).T, randn(n, 1024).T
    check({"mat_a": a, "mat_b": b, "offs": offsets([500, 524])})
