"""The torch reference, and what the check against float64 lets through."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from kgen.cases.jobs import eager_baseline
from kgen.measure import accuracy
from kgen.measure.accuracy import WrongResult, check
from kgen.measure.contenders import RESULT, contender, step
from kgen.measure.inputs import flops, make_grad, make_inputs, make_sets, moved_bytes
from kgen.measure.reference import reference
from kgen.measure.switches import near_switch

CAPPED = 'linear --name f --epilogue "c * tanh(x / c) + s" --input c:scalar --input s:full'
GATE = 'pointwise --name f --epilogue "where(x > y, x * z, 1)" --input y:row --input z:column'
EQUALS = [
    ("mm", "40,36,24", lambda input, mat2: input @ mat2),
    ("addmm --bias row", "40,36,24", lambda input, mat1, mat2: mat1 @ mat2 + input),
    ("bmm --activation relu", "2,40,36,24", lambda input, mat2: (input @ mat2).relu()),
    ("baddbmm --bias full", "2,40,36,24", lambda input, batch1, batch2: batch1 @ batch2 + input),
    ("mul_relu", "40,36", lambda x, y: (x * y[:, None]).relu()),
    (GATE, "40,36", lambda x, y, z: torch.where(x > y, x * z, 1)),
    (
        CAPPED,
        "40,36,24",
        lambda input, weight, bias, s: 1.5 * ((input @ weight.T + bias) / 1.5).tanh() + s,
    ),
    (
        "swiglu",
        "40,36,24",
        lambda input, gate_weight, up_weight: F.silu(input @ gate_weight.T) * (input @ up_weight.T),
    ),
]


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(accuracy, "SAMPLE_SIZE", 32)


def rounded_once(formula):
    def function(tensors):
        result = formula(**{name: tensor.double() for name, tensor in tensors.items()})
        return result.to(next(iter(tensors.values())).dtype)

    return partial(step, function)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("command", "shape", "formula"), EQUALS)
def test_a_right_module_passes_and_a_fault_in_any_last_element_fails(
    job_of, command, shape, formula, backward
):
    job = job_of(command, shape, backward)
    tensors, grad, right = make_inputs(job), make_grad(job), rounded_once(formula)
    check(job, right, tensors, grad)

    def faulty(name, tensors, grad):
        found = {key: value.clone() for key, value in right(tensors, grad).items()}
        found[name][(-1,) * found[name].dim()] += 1
        return found

    for name in right(tensors, grad):
        with pytest.raises(WrongResult, match=f"{name} is off at 1 of"):
            check(job, partial(faulty, name), tensors, grad)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda a, b: a.half().float() @ b.half().float(), "is off"),  # TF32's ten bits.
        (lambda a, b: a @ b * torch.nan, "the worst is nan"),
        (lambda a, b: (a @ b).double(), "torch.float64, not"),
    ],
)
def test_lost_precision_nan_and_a_wrong_dtype_fail(job_of, formula, message):
    job = job_of("mm --dtype fp32", "32,32,512")
    with pytest.raises(WrongResult, match=message):
        check(job, partial(step, lambda t: formula(*t.values())), make_inputs(job), None)


def test_either_side_of_a_kink_is_right(job_of):
    job = job_of("mm --dtype fp32 --activation relu", "8,8,2", backward=True)
    tensors = make_inputs(job)
    tensors["input"][0], tensors["mat2"][:, 0] = 1, torch.tensor([1.0, -1.0])
    nudged = rounded_once(lambda input, mat2: (input @ mat2 + 1e-9).relu())
    check(job, nudged, tensors, make_grad(job))


@pytest.mark.parametrize(
    ("text", "near"),
    [
        ("clamp(x, None, s)", [0, 0, 1, 0]),
        ("where(x > 1, abs(x), relu(s))", [1, 1, 0, 0]),
        ("maximum(2 * x, 2) * s", [0, 1, 0, 0]),
        ("tanh(x) * s", [0, 0, 0, 0]),
    ],
)
def test_only_what_is_near_a_kink_is_let_off(job_of, text, near):
    job = job_of(f'pointwise --name f --epilogue "{text}" --input s:scalar', "1,4")
    found = near_switch(job, {"x": torch.tensor([0.01, 0.99, 1.51, 1.53])})
    assert found.expand(4).tolist() == near


@pytest.mark.parametrize(
    ("command", "shape", "ops"),
    [
        ("mm", "3,4,5", "mm"),
        ("bmm", "2,3,4,5", "bmm"),
        ("addmm", "3,4,5", "addmm"),
        ("baddbmm", "2,3,4,5", "baddbmm"),
        ("linear --activation gelu_tanh", "3,4,5", "t addmm gelu"),
        ("swiglu", "3,4,5", "t mm t mm silu mul"),
        ("mul_relu", "3,4", "unsqueeze mul relu"),
        (CAPPED, "3,4,5", "t addmm div tanh mul add"),
    ],
)
def test_the_baseline_runs_only_the_ops_that_a_user_would_write(job_of, command, shape, ops):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    job, seen = job_of(command, shape), []
    function, tensors = contender(job, "torch"), make_inputs(job)
    with Recorder():
        function(tensors)
    assert seen == ops.split()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shape"),
    [
        (CAPPED, "3,4,5"),
        ("scaled_mm --math int8 --activation relu", "3,4,5"),
        ("scaled_mm --math int8 --activation relu", "32,16,16"),
        ("scaled_mm --math fp8", "32,16,16"),
    ],
)
def test_the_reference_compiles_as_one_graph(job_of, monkeypatch, command, shape):
    monkeypatch.setattr(torch, "compile", partial(eagerly, torch.compile))
    job = job_of(command, shape, backward=True)
    inputs, names = (make_inputs(job), make_grad(job)), ("compile", eager_baseline(job))
    found, expected = (step(contender(job, name), *inputs) for name in names)
    torch.testing.assert_close(found, expected)


def eagerly(compile, function, options, **flags):
    return compile(function, backend="aot_eager", **flags)


def test_nan_must_be_where_torch_has_it(job_of):
    job = job_of('pointwise --name f --epilogue "sqrt(x)"', "8,8")
    tensors = make_inputs(job)
    check(job, rounded_once(lambda x: x.sqrt()), tensors, None)
    with pytest.raises(WrongResult):
        check(job, rounded_once(lambda x: x.abs().sqrt()), tensors, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x ** 2 / +s - 1", [-3, -1.125, -5.5]),
        ("maximum(x, 0) + minimum(s, x)", [-2, 1, 5]),
        ("clamp(x, None, 1) + clamp(x, min=s)", [0, 2.5, 4]),
        ("where(x >= 0.5, 1, 0) * sqrt(8 * s) + where(s != 2, 7, abs(x))", [2, 4.5, 7]),
        ("gelu(x) * s / 2", [-0.0455003, 0.3457312, 2.9959503]),
        ("gelu_tanh(x) * s / 2", [-0.0454023, 0.3457140, 2.9963627]),
    ],
)
def test_expressions_have_torchs_values(job_of, text, expected):
    job = job_of(f'pointwise --name f --epilogue "{text}" --input s:full', "1,3")
    found = reference(job)({"x": torch.tensor([-2, 0.5, 3]), "s": torch.full((3,), 2.0)})
    assert found.tolist() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    ("command", "layout", "strides"),
    [
        ("mm", "NN", [(5, 1), (4, 1)]),
        ("mm", "TT", [(1, 3), (1, 5)]),
        ("linear", None, [(5, 1), (5, 1), (1,)]),
        ("linear", "NN", [(5, 1), (1, 4), (1,)]),
    ],
)
def test_a_layout_sets_the_strides(job_of, command, layout, strides):
    tensors = make_inputs(job_of(command, "3,4,5", layout=layout))
    assert [tensor.stride() for tensor in tensors.values()] == strides


def test_work_and_traffic(job_of):
    assert flops(job_of("bmm", "2,3,4,5")) == 240
    assert flops(job_of("swiglu", "3,4,5", backward=True)) == 720
    assert flops(job_of("mul_relu", "3,4")) == 0
    assert moved_bytes(job_of("addmm --bias row --dtype fp32", "3,4,5")) == 4 * (3 + 15 + 20 + 12)


def test_sets_exceed_the_cache_up_to_a_limit(job_of, monkeypatch):
    assert len(make_sets(job_of("mm", "8,8,8"))) == 64
    monkeypatch.setattr("kgen.measure.inputs.ROTATION_BYTES", 600)
    assert len(make_sets(job_of("mm", "8,8,8"))) == 3


def test_the_cublaslt_baseline_computes_the_same(job_of):
    job = job_of("linear --activation relu --dtype fp32", "3,4,5")
    tensors = make_inputs(job)
    fused = step(contender(job, "cublaslt"), tensors, None)[RESULT]
    torch.testing.assert_close(fused, reference(job)(tensors))
