"""linear_cross_entropy refuses bad calls, does no needless work, and is at home in torch."""

from functools import partial

import pytest
import torch
from losses import (
    ANY_DTYPE,
    CAPPED,
    LOSS,
    TENSORS,
    assert_right,
    by_torch,
    loss_inputs,
    loss_of,
    scratch_for,
    step,
)
from paths import FEW_SMS, forced_gradients, launches, pretending, products_among
from support import DEVICE, ON_GPU, load, randn, slow, tf32_allowed
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

HEAD = TENSORS[1:]
SMALL = {"tokens": 24, "vocabulary": 70, "k": 16}
CHUNKS = pytest.mark.parametrize("rows", [8, 32], ids=["three chunks", "one chunk"])


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.fixture
def ordered():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "name, change, error, message",
    [
        ("input", lambda x: x[:, 1:], RuntimeError, r"\(\.\.\., K\) and \(N, K\).*\(24, 15\)"),
        ("input", lambda x: x.half(), RuntimeError, "input must be .*--dtype any"),
        ("input", lambda x: None, TypeError, "input must be a dense Tensor"),
        ("linear_weight", lambda x: x[:0], RuntimeError, "N > 0"),
        ("linear_weight", lambda x: x[0], RuntimeError, r"\(N, K\)"),
        (
            "linear_weight",
            lambda x: x.float(),
            RuntimeError,
            "linear_weight must be torch.bfloat16",
        ),
        ("linear_bias", lambda x: x[1:], RuntimeError, r"linear_bias must be \(70,\), got \(69,\)"),
        ("target", lambda x: x[:, None], RuntimeError, r"target must be \(24,\), got \(24, 1\)"),
        ("target", lambda x: x.int(), RuntimeError, "target must be torch.int64"),
        ("target", lambda x: x.float(), RuntimeError, r"probabilities, target must be \(24, 70\)"),
        ("weight", lambda _: randn(69), RuntimeError, r": weight must be \(70,\), got \(69,\)"),
        ("weight", lambda _: randn(70).requires_grad_(), RuntimeError, "weight gets no gradient"),
        ("weight", lambda _: [1.0] * 70, TypeError, "weight must be a dense Tensor"),
        ("options", lambda _: {}, ValueError, "options must be None or torch's"),
        ("target", lambda x: x.to("meta"), RuntimeError, "target must be on"),
        ("target", lambda x: x.tolist(), TypeError, "target must be a dense Tensor"),
        ("reduction", lambda _: "avg", ValueError, "reduction must be mean, sum or none"),
        ("ignore_index", lambda _: 1.5, ValueError, "ignore_index must be an int"),
        ("label_smoothing", lambda _: 1.5, ValueError, "label_smoothing must be from 0 to 1"),
        ("label_smoothing", lambda _: "0", TypeError, "label_smoothing must be a number"),
        ("max_scratch", lambda _: 0, ValueError, "max_scratch must be an int from 1 up"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(name, change, error, message):
    inputs = loss_inputs(**SMALL)
    with launches(load(LOSS)) as launched, pytest.raises(error, match=message):
        loss_of()(**inputs | {name: change(inputs.get(name))})
    assert not launched


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--activation relu", "takes no --activation"),
        ("--batch-invariant", "takes no --batch-invariant"),
        ("--name f --epilogue x+y --input y:column", "takes only scalar inputs"),
        ("--name f --epilogue x+target --input target:scalar", "is the name of an argument"),
    ],
)
def test_what_is_not_built_is_refused(kgen, flags, message):
    assert message in kgen(f"emit {LOSS} {flags}", exit_code=2)


@pytest.mark.slow
@pytest.mark.parametrize("first, second", [("window", "rows"), ("weight", "options")])
def test_a_scalar_may_have_a_name_that_the_module_or_torch_uses(first, second):
    inputs = f"--input {first}:scalar --input {second}:scalar"
    command = f'{LOSS} --name f --epilogue "x / {first} + {second}" {inputs}'

    def loss(t, **arguments):
        return loss_of(command)(**arguments, **{first: t, second: 0})

    assert_right(loss, loss_inputs(**SMALL), t=2.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weight", "options"])
def test_the_function_may_have_the_name_of_one_of_torchs_arguments(name):
    assert_right(loss_of(f"{LOSS} --name {name}"), loss_inputs(**SMALL))


@pytest.mark.parametrize(
    "frozen, reduction, rows, products",
    [
        (TENSORS, "mean", 8, 0),
        (HEAD, "mean", 8, 3),
        (HEAD, "none", 8, 3),
        (("input", "linear_bias"), "mean", 8, 3),
        (("linear_bias",), "mean", 8, 6),
        (("linear_bias",), "none", 32, 2),
    ],
)
def test_only_the_wanted_gradients_are_computed(frozen, reduction, rows, products):
    inputs = loss_inputs(**SMALL)
    options = {"reduction": reduction, "max_scratch": scratch_for(rows, inputs)}
    with launches(load(LOSS)) as launched:
        assert_right(loss_of(), inputs, frozen=frozen, **options)
    assert len(products_among(launched)) == products
    assert sum(launch.kernel == "_logits_kernel" for launch in launched) == -(-24 // rows)


def test_a_frozen_head_keeps_only_the_inputs_gradient_and_the_targets():
    inputs, saved = loss_inputs(**SMALL), []
    inputs["input"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        loss_of()(**inputs)
    assert sorted(saved) == [(24,), (24, 16)]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_may_be_changed_in_place(reduction):
    def halved(**arguments):
        return loss_of()(**arguments).mul_(0.5)

    inputs = loss_inputs(**SMALL)
    found, wanted = (step(f, inputs, reduction=reduction) for f in (halved, loss_of()))
    assert_same({name: 2 * x for name, x in found.items()}, wanted)


@CHUNKS
@pytest.mark.parametrize("reduction", ["mean", *slow("none")])
def test_backward_twice_gives_the_same_bits_in_deterministic_mode(reduction, rows, ordered):
    inputs = loss_inputs(**SMALL)
    inputs["target"] %= 3
    leaves = [inputs[name].requires_grad_() for name in TENSORS]
    options = {"reduction": reduction, "max_scratch": scratch_for(rows, inputs)}
    with launches(load(LOSS)) as launched:
        loss = loss_of()(**inputs, **options).sum()
        first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in "12")
    assert_same(first, second)
    assert_same(first, tuple(assert_right(loss_of(), inputs, **options).values())[1:])
    assert "_restore_kernel" not in {launch.kernel for launch in launched}


@CHUNKS
@pytest.mark.parametrize("name", TENSORS[:2])
def test_a_second_derivative_is_refused(name, rows):
    inputs = loss_inputs(**SMALL)
    loss = loss_of()(**inputs | {name: inputs[name].requires_grad_()}, max_scratch=rows * 256)
    (grad,) = torch.autograd.grad(loss, inputs[name], create_graph=True)
    with pytest.raises(NotImplementedError, match=f"^{LOSS} has no second derivative.*undo"):
        grad.float().square().sum().backward()


def test_without_backward():
    loss, inputs = loss_of(f"{CAPPED} --no-backward"), loss_inputs(**SMALL)
    assert_right(loss, inputs, frozen=TENSORS, cap=3.0, reduction="none", max_scratch=1)
    with pytest.raises(RuntimeError, match="--no-backward"):
        step(loss, inputs, cap=3.0)


def test_cpu_tensors_go_to_torch_only_where_that_was_asked_for():
    inputs = {name: x.cpu() for name, x in loss_inputs(**SMALL).items()}
    command, options = f"{LOSS} --cpu torch", {"reduction": "none", "label_smoothing": 0.1}
    with launches(load(command)) as launched:
        assert_same(step(loss_of(command), inputs, **options), step(by_torch, inputs, **options))
    assert not launched
    if ON_GPU:
        with pytest.raises(RuntimeError, match="must be on a GPU"):
            loss_of()(**inputs)


def test_autocast_casts_float32_parameters():
    inputs = loss_inputs(**SMALL)
    wanted = step(loss_of(), inputs)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = step(loss_of(), inputs, dtype=torch.float32)
    assert_same(found, {name: x.float() for name, x in wanted.items()})


@CHUNKS
@pytest.mark.parametrize("frozen", [(), HEAD[:1]])
def test_flops_are_counted_as_torch_counts_them(frozen, rows):
    inputs, counts = loss_inputs(**SMALL, bias=False), []
    for function in (loss_of(), by_torch):
        with FlopCounterMode(display=False) as counter:
            step(function, inputs, frozen=frozen, max_scratch=scratch_for(rows, inputs))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_takes_one_graph_for_any_number_of_tokens(dynamic, reduction):
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(loss_of(CAPPED), fullgraph=True, dynamic=dynamic, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 9, 21)[: 3 if dynamic else 1]:
            inputs = loss_inputs(tokens, 70, 16)
            assert_right(compiled, inputs, cap=3.0, reduction=reduction, max_scratch=8 * 256)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    inputs = loss_inputs(**SMALL, bias=False)
    wanted = step(loss_of(), inputs)
    leaves = [inputs[name].requires_grad_() for name in TENSORS[:2]]
    checkpoint(loss_of(), *inputs.values(), use_reentrant=reentrant).backward()
    assert_same([x.grad for x in leaves], [wanted[name] for name in TENSORS[:2]])


@pytest.mark.slow
def test_torch_func_grad():
    inputs = loss_inputs(**SMALL, bias=False)
    found = torch.func.grad(loss_of(), argnums=(0, 1))(*inputs.values())
    assert_same(found, tuple(step(loss_of(), inputs).values())[1:])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("path", ["pointer", "pointer split", "tma", "tma split", "tma tail"])
def test_chunks_add_up_on_each_path_of_the_gradients(path, dtype):
    inputs = loss_inputs(256, 136, 136, dtype, bias=False)
    with forced_gradients(load(ANY_DTYPE), path):
        assert_right(loss_of(ANY_DTYPE), inputs, max_scratch=scratch_for(128, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gpu_without_tma(dtype):
    inputs, module = loss_inputs(dtype=dtype), load(ANY_DTYPE)
    with pretending(module, arch="plain", sms=FEW_SMS), launches(module) as launched:
        assert_right(loss_of(ANY_DTYPE), inputs, max_scratch=scratch_for(32, inputs))
    assert not any(launch.by_tma for launch in launched)


@pytest.mark.gpu
def test_tf32_is_used_only_where_torch_uses_it():
    inputs = loss_inputs(512, 4096, 256, torch.float32)
    exact = step(loss_of(ANY_DTYPE), inputs)
    with tf32_allowed():
        found = assert_right(loss_of(ANY_DTYPE), inputs, max_scratch=scratch_for(256, inputs))
    assert not torch.equal(found["loss"], exact["loss"])


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_cuda_graph_replays_with_new_targets(reduction, ordered):
    inputs, graph = loss_inputs(700, 3000, 64), torch.cuda.CUDAGraph()
    options = {"reduction": reduction, "max_scratch": scratch_for(256, inputs)}
    options["grad"] = torch.ones((), device=DEVICE)
    step(loss_of(), inputs, **options)
    with torch.cuda.graph(graph):
        found = step(loss_of(), inputs, **options)
    for ignored in (0, 650, 100):
        inputs["target"].random_(3000)[:ignored] = -100
        graph.replay()
        assert_same(found, step(loss_of(), inputs, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [TENSORS, HEAD, ()], ids=["inference", "frozen", "training"])
def test_memory_is_bounded_whatever_the_number_of_tokens(frozen):
    inputs, limit = loss_inputs(32768, 32768, 64, bias=False), 2**26
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(loss_of(), inputs, frozen=frozen, max_scratch=limit)
    trained = sum(inputs[name].numel() for name in TENSORS[:2] if name not in frozen)
    allowed = limit * ((trained > 0) + 1 / 8) + 6 * trained
    assert torch.cuda.max_memory_allocated() - before < allowed


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits_in_one_chunk():
    """Each token is the same as one of the first 256, so the far ones must match those."""
    inputs = loss_inputs(256, 131072, 64, bias=False)
    many = inputs | {"input": inputs["input"].repeat(66, 1), "target": inputs["target"].repeat(66)}
    found = step(loss_of(), many, reduction="none", max_scratch=2**33)
    wanted = assert_right(loss_of(), inputs, reduction="none")
    torch.testing.assert_close(found["loss"][-256:], wanted["loss"])
    torch.testing.assert_close(found["input"][-256:], wanted["input"], atol=2e-3, rtol=1.6e-2)
    weight = 66 * wanted["linear_weight"]
    torch.testing.assert_close(found["linear_weight"], weight, atol=0.05, rtol=1.6e-2)


@pytest.mark.gpu
def test_the_forward_pass_gives_the_same_bits_on_every_run():
    inputs = loss_inputs(3000, 20000, 256) | {"input": randn(3000, 256, requires_grad=True)}
    first, *others = (loss_of()(**inputs, reduction="none", max_scratch=2**25) for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.slow
@pytest.mark.parametrize("counted", [0, 11])
def test_a_count_of_tokens_that_depends_on_data_compiles_even_if_it_is_zero(ordered, counted):
    """In deterministic mode, memory that nothing wrote is NaN."""

    def filtered(function, input, target, **others):
        return function(input[target >= 0], target=target[target >= 0], reduction="sum", **others)

    inputs = loss_inputs(**SMALL)
    inputs["target"][counted:] = -100
    ours = partial(filtered, loss_of(), max_scratch=1)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = step(torch.compile(ours, fullgraph=True, backend="aot_eager"), inputs)
    assert_same(found, step(ours, inputs))
    assert all(x.isfinite().all() and x.any() == bool(counted) for x in found.values())
