"""The suites that run a whole model, on a tiny one."""

import json
from functools import partial

import pytest
import torch
from click.testing import CliRunner

pytest.importorskip("peft")

import model_cases  # noqa: E402
import suites  # noqa: E402
import whole_models  # noqa: E402

pytestmark = pytest.mark.slow
TINY = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "vocab_size": 64}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture
def graphs(monkeypatch):
    """Collects each graph that torch.compile captures, and runs it as it is."""

    def backend(graph, inputs):
        captured.append(graph)
        return graph.forward

    def compile(function=None, **options):
        return real(function, **options | {"backend": backend})

    captured, real = [], torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(whole_models, "pin_triton", lambda: None)
    return captured


@pytest.fixture
def bench(graphs, fake_gpu, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/tiny.json").write_text(json.dumps(TINY))
    rows = "model_step,tiny,2,8,", "model_lora,tiny,2,8,lora", "model_token,tiny,1,1,"
    rows += "model_compile,tiny,2,8,", "model_lora_compile,tiny,2,8,lora"
    rows += "model_generate,tiny,1,4,generate", "model_padded_compile,tiny,8,8,padded"
    (tmp_path / "model-cases.csv").write_text("\n".join(["suite,model,batch,length,with", *rows]))
    adopt = whole_models.adopt
    monkeypatch.setattr(model_cases, "FOLDER", tmp_path)
    monkeypatch.setitem(suites.NEEDS, "liger", "a_package_that_is_not_installed")
    monkeypatch.setattr(whole_models, "DEVICE", "cuda" if torch.cuda.device_count() else "cpu")
    monkeypatch.setattr(whole_models, "adopt", lambda *x: partial(adopt(*x), min_rows=0))
    monkeypatch.setitem(whole_models.GENERATION, "min_new_tokens", 2)
    monkeypatch.setitem(whole_models.GENERATION, "max_new_tokens", 2)
    monkeypatch.setattr(whole_models, "time_eagerly", lambda *_: (12, 10))
    return lambda suite: CliRunner().invoke(suites.main, ["--suite", suite])


def test_each_model_is_held_to_its_floor(bench):
    result = bench("model")
    assert result.output.count("10.0   1.20") == 7, result.output
    missed = "model_step, model_lora, model_padded_compile"
    assert result.exit_code == 1 and result.output.endswith(f"under a floor: {missed}\n")


@pytest.mark.parametrize("suite, blocks", [("model_compile", 1), ("model_lora_compile", 2)])
def test_compile_takes_one_graph_for_the_head_and_one_for_like_blocks(bench, graphs, suite, blocks):
    """Under LoRA, the first block's input needs no gradient."""
    result = bench(suite)
    assert result.exit_code == 0, result.output
    assert ["cross_entropy" in x.code for x in graphs] == [False] * blocks + [True]


def test_a_wrong_gradient_is_not_timed(bench, monkeypatch):
    def doubling_swap(model):
        def double(module, args, output):
            return output + (output - output.detach())

        model.model.norm.register_forward_hook(double)

    monkeypatch.setattr(whole_models, "adopt", lambda config: doubling_swap)
    result = bench("model_step")
    assert result.exit_code == 1 and "gradients or logits are off by" in result.output


@pytest.fixture
def bench_in_8_bits(bench, tmp_path):
    def run(suite, choices):
        rows = f"suite,model,batch,length,with\n{suite},tiny,2,8,{choices}"
        (tmp_path / "model-cases.csv").write_text(rows)
        return bench(suite)

    return run


def test_8_bits_are_timed_against_the_swap_in_bf16(bench_in_8_bits, monkeypatch):
    def time_eagerly(theirs, ours, rounds):
        wide, narrow = (step.__self__.report.fused for step in (theirs, ours))
        assert narrow - wide == {"math_int8": 6}
        return 12, 10

    monkeypatch.setattr(whole_models, "time_eagerly", time_eagerly)
    result = bench_in_8_bits("model_math_lora_int8", "lora int8")
    assert result.exit_code == 0 and "floor met" in result.output, result.output


def test_a_step_that_stayed_wide_is_not_timed(bench_in_8_bits, monkeypatch):
    adopt = whole_models.adopt
    monkeypatch.setattr(whole_models, "adopt", lambda *x: partial(adopt(*x), min_rows=17))
    result = bench_in_8_bits("model_math_int8", "int8")
    assert result.exit_code == 1 and "only 0 of 6 calls multiplied in int8" in result.output


def test_torchao_is_compiled_and_leaves_the_head_wide(bench_in_8_bits, graphs):
    pytest.importorskip("torchao")
    result = bench_in_8_bits("model_torchao", "torchao_rowwise")
    assert result.exit_code == 0, result.output
    assert ["float8" in x.code for x in graphs] == [True, False]


def test_a_missing_torchao_is_skipped_with_the_reason(bench_in_8_bits, monkeypatch):
    monkeypatch.setitem(suites.NEEDS, "torchao_rowwise", "absent")
    result = bench_in_8_bits("model_torchao", "torchao_rowwise")
    assert "Skipped model_torchao, tiny 2x8 torchao_rowwise: absent is not" in result.output
