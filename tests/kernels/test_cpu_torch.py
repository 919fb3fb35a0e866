"""With `--cpu torch`, CPU tensors go through torch's ops, and the module is otherwise the same."""

import inspect
from contextlib import ExitStack

import pytest
import support
import torch
from catalogue import (
    BADDBMM,
    BMM,
    CAPPED,
    FULL,
    GATE,
    LINEAR,
    LINEAR_GELU,
    MM,
    MUL_RELU,
    ROW,
    SWIGLU,
)
from paths import launches
from subject import K, M, N, Subject, gradients
from support import randn, run_script, slow

# Each module must be generated, so the default run takes only two.
OTHERS = slow(MM, BMM, BADDBMM, LINEAR, CAPPED, SWIGLU, MUL_RELU, GATE)


@pytest.fixture
def on_cpu(monkeypatch):
    """Gives a command's subject with the flag, and fails the test if that launches a kernel."""
    monkeypatch.setattr(support, "DEVICE", "cpu")
    records = []
    with ExitStack() as stack:

        def subject_of(command):
            subject = Subject(f"{command} --cpu torch")
            records.append(stack.enter_context(launches(subject.module, run=False)))
            return subject

        yield subject_of
    assert not any(records)


@pytest.mark.slow
def test_no_interpreter_is_needed_and_modules_without_the_flag_name_it(tmp_path):
    outside = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    printed = run_script("script_cpu_torch.py", TRITON_CACHE_DIR=str(tmp_path), **outside)
    assert ["--cpu torch" in line for line in printed.splitlines()] == [True] * 4
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [ROW, LINEAR_GELU, *OTHERS])
def test_values_and_gradients(on_cpu, command):
    subject = on_cpu(command)
    scales = {"alpha": -1.5, "beta": 0.75} if subject.op.scaled else {}
    subject.check(**subject.inputs(), **scales)
    subject.check_training(**subject.inputs(requires_grad=True), **scales)


@pytest.mark.parametrize("sizes", [(0, N, K), (M, 0, K), (M, N, 0)], ids=str)
@pytest.mark.parametrize("command", [ROW, LINEAR_GELU])
def test_empty_sizes(on_cpu, command, sizes):
    subject = on_cpu(command)
    subject.check_training(**subject.inputs(*sizes, requires_grad=True))


def test_bias_is_not_read_when_beta_is_zero(on_cpu):
    subject = on_cpu(ROW)
    inputs = subject.inputs()
    inputs["input"].fill_(torch.nan)
    assert subject.check(**inputs, beta=0).isfinite().all()


@pytest.mark.parametrize("command", [ROW, LINEAR_GELU, *slow(MM, BMM, BADDBMM)])
def test_fp32_result(on_cpu, command):
    subject = on_cpu(command)
    subject.check_training(**subject.inputs(requires_grad=True), out_dtype=torch.float32)


@pytest.mark.parametrize("command", [ROW, *slow(MM, BMM, BADDBMM)])
def test_out(on_cpu, command):
    subject = on_cpu(command)
    inputs, name = subject.inputs(M, K, K), subject.op.operands[0]
    operand = inputs[name].clone()
    for out in operand.new_empty(0), torch.empty_like(operand), operand:
        assert subject(**inputs | {name: operand}, out=out) is out
        subject.check_result(out, **inputs)


@pytest.mark.parametrize("command", [ROW, *slow(MM, BMM, BADDBMM, MUL_RELU)])
def test_backward_function(on_cpu, command):
    subject = on_cpu(command)
    backward = getattr(subject.module, f"{subject.op.name}_backward")
    names = [name for name in inspect.signature(backward).parameters if name in subject.inputs()]
    inputs = subject.inputs(requires_grad=True)
    upstream = torch.randn_like(subject.by_torch(**inputs))
    with torch.no_grad():
        found = backward(upstream, **inputs)
        only_last = backward(upstream, **inputs, needs=[name == names[-1] for name in names])
    subject.check_gradients(dict(zip(names, found, strict=True)), upstream, **inputs)
    assert [gradient is not None for gradient in only_last] == [n == names[-1] for n in names]


@pytest.mark.parametrize(
    "command, name", [(LINEAR_GELU, "LinearGeluTanh"), *slow((LINEAR, "Linear"))]
)
def test_layer_with_fp32_parameters_under_autocast(on_cpu, command, name):
    subject = on_cpu(command)
    layer = getattr(subject.module, name)(K, N)
    input, upstream = randn(5, 8, K, dtype=torch.float32, requires_grad=True), randn(5, 8, N)
    wide = dict(layer.named_parameters(), input=input)
    narrow = {name: t.detach().bfloat16().requires_grad_() for name, t in wide.items()}
    with torch.autocast("cpu", torch.bfloat16):
        result = layer(input)
    subject.check_result(result, **narrow)
    found = {name: t.bfloat16() for name, t in gradients(result, upstream, wide).items()}
    subject.check_gradients(found, upstream, **narrow)


def test_autocast_rounds_nothing_of_an_fp32_result(on_cpu):
    subject = on_cpu(ROW)
    inputs = subject.inputs() | {"input": randn(M, 1, dtype=torch.float32)}
    with torch.autocast("cpu", torch.bfloat16):
        result = subject(**inputs, out_dtype=torch.float32)
    subject.check_result(result, **inputs, out_dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("command", [LINEAR_GELU, ROW, CAPPED, SWIGLU, GATE])
def test_full_graph_trains(on_cpu, command):
    subject = on_cpu(command)
    torch.compiler.reset()
    compiled = torch.compile(subject.function, backend="aot_eager", fullgraph=True)
    subject.check_training(compiled, **subject.inputs(requires_grad=True))


@pytest.mark.parametrize(
    "command, change, words",
    [
        (ROW, lambda given: {n: t.float() for n, t in given.items()}, "--dtype (fp32|any)"),
        (ROW, lambda given: {"mat2": given["mat2"].half()}, "mat2"),
        (ROW, lambda given: {"mat2": given["mat2"][1:]}, "mat2"),
        (ROW, lambda given: {"mat1": given["mat1"].to_sparse()}, "mat1"),
        (ROW, lambda given: {"mat2": given["mat2"].to("meta")}, "meta"),
        (ROW, lambda given: {"input": randn(M), "beta": 0}, "input"),
        (ROW, lambda given: {"alpha": "3"}, "alpha"),
        (ROW, lambda given: {"out_dtype": torch.float64}, "out_dtype"),
        (ROW, lambda given: {"out": randn(M, N + 1)}, "out"),
        (ROW, lambda given: {"out": randn(M, N, requires_grad=True)}, "out"),
        (LINEAR_GELU, lambda given: {"weight": randn(K), "bias": None}, "weight"),
        (LINEAR_GELU, lambda given: {"bias": given["bias"].half()}, "bias"),
        *slow(
            (SWIGLU, lambda given: {"up_weight": randn(1, K)}, "up_weight"),
            (GATE, lambda given: {"scale": randn(M, N)}, "scale"),
            (FULL, lambda given: {"mat1": given["mat1"].requires_grad_()}, "--no-backward"),
        ),
    ],
)
def test_what_the_gpu_refuses_is_refused(on_cpu, command, change, words):
    # torch takes most of these, and a test that passed on the CPU would then fail on the GPU.
    subject = on_cpu(command)
    inputs = subject.inputs()
    with pytest.raises((TypeError, RuntimeError), match=words):
        subject(**inputs | change(inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("command", [ROW, LINEAR_GELU])
def test_gpu_tensors_still_run_the_kernels(command):
    subject = Subject(f"{command} --cpu torch")
    inputs = subject.inputs(requires_grad=True)
    with launches(subject.module) as launched:
        subject.check_training(**inputs)
    assert launched
    name = subject.op.operands[0]
    with pytest.raises(RuntimeError, match="cpu"):
        subject(**inputs | {name: inputs[name].cpu()})
