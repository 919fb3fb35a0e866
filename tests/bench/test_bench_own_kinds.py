"""`kgen bench` beyond plain products: the inputs, the baselines and the check."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from kgen.measure import loss
from kgen.measure.accuracy import WrongResult, check
from kgen.measure.contenders import RESULT, contender, load_module, step
from kgen.measure.inputs import flops, input_bytes, make_grad, make_inputs
from kgen.measure.quantised import as_arguments
from kgen.measure.reference import reference

CASES = [
    ("linear_cross_entropy", "24,72,16", 2 * 24 * 72 * 16),
    ("linear_log_probs", "24,72,16", 2 * 24 * 72 * 16),
    ("grouped_mm", "3,64,24,16", 2 * 64 * 24 * 16),
    ("experts", "4,24,8,16,2", 6 * 24 * 2 * 8 * 16),
]
BLOCKS = [("mlp", "24,40,16", 6 * 24 * 40 * 16), ("qkv", "24,512,16", 2 * 24 * 768 * 16)]


@pytest.mark.parametrize("command, shape, count", CASES + BLOCKS)
def test_torchs_own_passes_and_a_fault_in_any_result_fails(
    job_of, monkeypatch, command, shape, count
):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 10 * 72)
    job = job_of(command, shape, backward=True)
    tensors, grad, right = make_inputs(job), make_grad(job), partial(step, reference(job))
    check(job, right, tensors, grad)
    assert flops(job) == 3 * count

    def faulty(name, tensors, grad):
        found = {key: value.clone() for key, value in right(tensors, grad).items()}
        found[name][(-1,) * found[name].dim()] += found[name].abs().max() / 4
        return found

    for name in right(tensors, grad):
        with pytest.raises(WrongResult, match=f"{name} is off at 1 of"):
            check(job, partial(faulty, name), tensors, grad)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["mlp", "qkv", "mlp --lora", "qkv --lora", "experts --lora"])
def test_the_command_measures_an_op_of_several_layers(kgen, fake_gpu, command):
    kgen(f"emit {command} --no-shim -o .")
    shape = "4,24,96,32,2" if "experts" in command else "24,96,32"
    kgen(f"bench {next(Path().glob('*.py'))} --shape {shape} --backward --json out.json")
    assert [case["error"] for case in json.loads(Path("out.json").read_text())["cases"]] == [None]


@pytest.mark.parametrize(
    "command, shape", [*(case[:2] for case in CASES[1:]), ("experts --lora", "4,24,8,16,2")]
)
def test_the_baseline_that_is_timed_computes_the_same(job_of, command, shape):
    job = job_of(command, shape)
    tensors = make_inputs(job)
    found, wanted = contender(job, "torch")(tensors), reference(job)(tensors)
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0.02)


@pytest.mark.slow
def test_transformers_layer_is_given_the_jobs_tensors(job_of):
    from experts import their_layer

    job = job_of("experts", "4,24,8,16,2", backward=True)
    inputs = make_inputs(job), make_grad(job)
    found, wanted = (step(f, *inputs) for f in (their_layer(job, compiled=False), reference(job)))
    torch.testing.assert_close(found, wanted, atol=0.1, rtol=0.05)
    assert found[RESULT].any()


def test_routing_is_uneven_and_no_token_chooses_an_expert_twice(job_of):
    index = make_inputs(job_of("experts", "32,4096,8,8,4"))["top_k_index"]
    counts = index.flatten().bincount()
    assert counts.max() > 3 * counts.min() and index.sort(1).values.diff(dim=1).all()
    offs = make_inputs(job_of("grouped_mm", "32,4096,8,8"))["offs"]
    assert offs[-1] == 4096 and offs.diff().max() > 3 * offs.diff().min() >= 0


@pytest.mark.slow
def test_the_command_gives_each_case_to_the_module_that_fits_it(kgen, fake_gpu):
    for command, _, _ in CASES:
        kgen(f"emit {command} --no-shim -o .")
    Path("cases.csv").write_text(
        "groups,m,n,k,top\n,24,72,16,\n3,64,24,16,\n4,24,8,16,2\n2,8,8,8,3\n"
    )
    files = " ".join(f"{command}_bf16.py" for command, _, _ in CASES)
    printed = kgen(f"bench {files} --cases cases.csv --json out.json")
    assert "cannot choose 3 of 2 experts" in printed
    cases = json.loads(Path("out.json").read_text())["cases"]
    assert [(case["op"], case["error"]) for case in cases] == [(name, None) for name, _, _ in CASES]


@pytest.mark.parametrize("kind, bits", [("fp8", 8), ("int8", 8), ("int4", 4)])
def test_torch_is_timed_on_exactly_what_a_quantised_weight_means(job_of, kgen, kind, bits):
    job = job_of(f"linear --weights {kind}", "4,24,256", backward=True)
    tensors = make_inputs(job)
    kgen(f"emit linear --weights {kind} --no-shim -o .")
    module = load_module(job.target.path.absolute())
    eye, narrow = torch.eye(256).to(tensors["weight"]), as_arguments(tensors)
    assert torch.equal(
        module._in_torch(eye, narrow["weight"], narrow["scale"]).T, tensors["weight"]
    )
    assert step(reference(job), tensors, make_grad(job)).keys() == {RESULT, "input", "bias"}
    assert input_bytes(job) == 2 * (4 * 256 + 24) + 24 * 256 * bits // 8


@pytest.mark.parametrize("name", ["input", "lora_a", "lora_b"])
def test_a_fault_in_any_gradient_under_an_adapter_fails(job_of, name):
    job = job_of("linear --lora", "300,24,32", backward=True)
    tensors, grad, right = make_inputs(job), make_grad(job), partial(step, reference(job))
    check(job, right, tensors, grad)
    found = right(tensors, grad)
    found[name][-1, -1] += found[name].abs().max() / 4
    with pytest.raises(WrongResult, match=f"{name} is off at 1 of"):
        check(job, lambda *_: found, tensors, grad)


@pytest.mark.parametrize("layout", ["NT", "NN"])
def test_a_quantised_weight_has_the_layout_of_torchs_copy(job_of, layout):
    job = job_of("linear --weights int4", "4,24,256")
    tensors = make_inputs(replace(job, case=replace(job.case, layout=layout)))
    for each in (tensors, as_arguments(tensors)):
        assert each["weight"].is_contiguous() == (layout == "NT")
