"""`kgen bench` on modules with --math: the inputs, the baselines and the check."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from kgen.cases.jobs import with_flags
from kgen.errors import UsageError
from kgen.measure import accuracy, scaled
from kgen.measure.accuracy import WrongResult, check
from kgen.measure.contenders import RESULT, contender, step
from kgen.measure.inputs import flops, make_grad, make_inputs, moved_bytes
from kgen.measure.reference import yardstick

GATED = "--name f --epilogue 'relu(x) * gate * c' --input gate:full --input c:scalar"
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(accuracy, "SAMPLE_SIZE", 32)


def scaled_sums(sums, tensors):
    x = sums * tensors["scale_a"] * tensors["scale_b"] + tensors["bias"]
    return x.to(tensors["bias"].dtype)


def exactly(tensors):
    return scaled_sums(tensors["mat_a"].double() @ tensors["mat_b"].double(), tensors)


def in_14_bits(tensors):
    """As tensor cores sum fp8: 32 terms at a time, each cut off 13 bits below the largest."""
    terms = tensors["mat_a"].double()[:, None] * tensors["mat_b"].double().T
    sums = terms.new_zeros(*terms.shape[:2], 1)
    for part in terms.split(32, -1):
        part = torch.cat([sums, part], -1)
        unit = 2 ** (part.abs().amax(-1, keepdim=True).clamp(min=1).log2().floor() - 13)
        sums = ((part / unit).trunc() * unit).sum(-1, keepdim=True)
    return scaled_sums(sums[..., 0], tensors)


@pytest.mark.parametrize(
    "command, shape, share",
    [
        ("scaled_mm --math int8", "40,48,64", 1 / 16),
        (f"scaled_mm --math fp8 {GATED}", "40,48,64", 1 / 16),
        ("linear --math int8 --activation relu", "40,48,64", 1 / 4),
        ("linear --math fp8 --weights fp8", "40,48,64", 1 / 2),
        ("linear --math int8 --weights int8 --lora", "40,48,64", 1 / 4),
        ("mlp --math int8 --weights int8", "24,40,64", 1 / 4),
        ("qkv --math fp8 --lora", "24,128,64", 1 / 2),
    ],
)
def test_the_rounding_passes_and_a_fault_in_any_result_fails(job_of, command, shape, share):
    job = job_of(command, shape, backward=True)
    tensors, grad, right = make_inputs(job), make_grad(job), partial(step, yardstick(job))
    check(job, right, tensors, grad)

    def faulty(name, tensors, grad):
        found = {key: value.clone() for key, value in right(tensors, grad).items()}
        found[name][(-1,) * found[name].dim()] += found[name].abs().max() * share
        return found

    for name in right(tensors, grad):
        with pytest.raises(WrongResult, match=f"{name} is off at 1 of"):
            check(job, partial(faulty, name), tensors, grad)


def test_a_layer_of_int8_that_rounds_as_fp8_does_fails(job_of):
    job, coarser = (job_of(f"linear --math {math}", "40,48,64") for math in ("int8", "fp8"))
    with pytest.raises(WrongResult, match="is off"):
        check(job, partial(step, yardstick(coarser)), make_inputs(job), None)


@pytest.mark.slow
def test_short_sums_of_fp8_pass_only_on_the_checks_own_operands(job_of, monkeypatch):
    job = job_of("scaled_mm --math fp8 --dtype fp32", "8,8,32768")
    check(job, partial(step, in_14_bits), make_inputs(job), None)
    monkeypatch.setattr(scaled, "with_exact_sums", lambda tensors: tensors)
    with pytest.raises(WrongResult, match="is off"):
        check(job, partial(step, in_14_bits), make_inputs(job), None)


@pytest.mark.parametrize("math", ["int8", "fp8"])
@pytest.mark.parametrize("fault", ["last term", "scale_a", "scale_b"])
def test_a_lost_term_or_a_neighbours_scale_fails(job_of, math, fault):
    def faulty(tensors):
        if fault == "last term":
            shorter = {"mat_a": tensors["mat_a"][:, :-1], "mat_b": tensors["mat_b"][:-1]}
            return exactly(tensors | shorter)
        return exactly(tensors | {fault: tensors[fault].roll(1)})

    job = job_of(f"scaled_mm --math {math}", "40,48,4096")
    check(job, partial(step, exactly), make_inputs(job), None)
    with pytest.raises(WrongResult, match="is off"):
        check(job, partial(step, faulty), make_inputs(job), None)


@pytest.mark.parametrize(
    "command, products",
    [
        ("scaled_mm --math int8", ["_int_mm"]),
        ("scaled_mm --math fp8 --activation relu", ["_scaled_mm", "relu"]),
        ("linear --math int8", ["addmm"]),
    ],
)
def test_the_baseline_runs_nothing_but_torchs_product(job_of, command, products):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                seen.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    job, seen = job_of(command, "32,48,64"), []
    function, tensors = contender(job, "torch"), make_inputs(job)
    with Recorder():
        function(tensors)
    assert seen == products


@pytest.mark.parametrize("baseline", ["torch", "widened"])
@pytest.mark.parametrize("math", ["int8", "fp8"])
def test_a_baseline_computes_the_same_and_trains_the_same_tensors(job_of, math, baseline):
    job = job_of(f"scaled_mm --math {math} --activation silu", "32,48,64", True, layout="TN")
    tensors, grad = make_inputs(job), make_grad(job)
    found = step(contender(job, baseline), tensors, grad)
    wanted = step(lambda tensors: F.silu(exactly(tensors)), tensors, grad)
    assert found.keys() == {RESULT, "bias"}
    torch.testing.assert_close(found, wanted, atol=0.05, rtol=0.02)


@pytest.mark.parametrize(
    "command, shape, baseline",
    [
        ("scaled_mm --math int8", "17,8,24", "torch"),
        ("scaled_mm --math int8", "16,8,24", "widened"),
        ("scaled_mm --math int8", "17,12,24", "widened"),
        ("scaled_mm --math fp8", "1,16,48", "torch"),
        ("scaled_mm --math fp8", "1,16,24", "widened"),
        ("scaled_mm --math fp8 --dtype fp32", "1,16,48", "widened"),
        ("linear --math int8", "1,3,5", "torch"),
    ],
)
def test_a_case_that_torch_refuses_is_held_against_widening(job_of, command, shape, baseline):
    (job,) = with_flags([job_of(command, shape)], False, False, ["compile"])
    assert job.baselines == (baseline, "compile")


@pytest.mark.parametrize(
    "flags, backward, tf32, baselines, message",
    [
        ("", True, False, [], "has no gradient"),
        ("--dtype fp32", False, True, [], "--tf32 needs an fp32 product"),
        ("--activation relu", False, False, ["cublaslt"], "needs linear or addmm"),
    ],
)
def test_flags_that_mean_nothing_for_scaled_mm(job_of, flags, backward, tf32, baselines, message):
    job = job_of(f"scaled_mm --math int8 {flags}", "32,32,32", bias="none" if backward else None)
    with pytest.raises(UsageError, match=message):
        with_flags([job], backward, tf32, baselines)


def test_the_operands_of_scaled_mm_are_bytes_and_get_no_gradient(job_of):
    job = job_of("scaled_mm --math fp8", "3,4,5", backward=True)
    assert flops(job) == 2 * 3 * 4 * 5
    assert moved_bytes(job) == (15 + 20) + 4 * (3 + 4) + 2 * 2 * (4 + 12)


@pytest.mark.parametrize(
    "command, flags",
    [
        ("scaled_mm --math int8", "--shape 8,40,64"),
        slow(f"scaled_mm --math fp8 {GATED}", "--backward --layout NN"),
        slow("linear --math fp8 --activation relu", "--backward"),
        slow("linear --math int8 --weights int8 --lora --activation relu", "--backward"),
        slow("mlp --math int8", "--backward"),
        slow("qkv --math fp8 --weights fp8 --lora", "--backward"),
    ],
)
def test_the_command_passes_the_real_kernels(kgen, fake_gpu, command, flags):
    kgen(f"emit {command} --no-shim -o .")
    kgen(f"bench {next(Path().glob('*.py'))} --shape 40,96,64 {flags} --json out.json")
    cases = json.loads(Path("out.json").read_text())["cases"]
    baselines = [timing["baseline"] for case in cases for timing in case["timings"]]
    assert baselines == (["torch", "widened"] if "--shape" in flags else ["torch"])
