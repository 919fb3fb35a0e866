"""`kgen adopt`: what it finds, what it writes, and what it refuses."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from kgen.cases.jobs import Target, plan_jobs
from kgen.cases.sheet import read_sheet
from kgen.spec.adoption import Adoption
from kgen.vendor.comparison import read_stamped

pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128}
LLAMA = {"model_type": "llama", "num_attention_heads": 4, **SIZES}
GPT2 = {"model_type": "gpt2", "n_embd": 48, "n_layer": 1, "vocab_size": 101}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.fixture
def adopt(kgen):
    def run(config, flags="", exit_code=0):
        Path("model").mkdir(exist_ok=True)
        Path("model/config.json").write_text(json.dumps(config))
        return kgen(f"adopt model -o app {flags}", exit_code)

    return run


def adoption():
    return Adoption.parse(read_stamped(Path("app/swap.py")).recipe.command)


def rows():
    with open("app/cases.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_a_llama_gets_its_modules_a_swap_and_its_shapes(adopt, kgen):
    output = adopt(LLAMA, "--tokens 100-300")
    assert "block: model.layers.* (2)" in output and "from app.swap import swap" in output
    modules = "linear_cross_entropy_bf16", "linear_lora_bf16"
    modules += "linear_log_probs_bf16", "mlp_bf16", "mlp_lora_bf16", "qkv_bf16", "qkv_lora_bf16"
    names = {f"{name}{end}.py" for name in modules for end in ("", "_precompile")}
    names |= {"_kgen_runtime.py", "_kgen_precompile.py", "_kgen_swap.py", "swap.py", "cases.csv"}
    assert {path.name for path in Path("app").iterdir()} == names
    assert {row["m"] for row in rows()} == {"100", "256", "300"}
    assert {(row["op"], row["n"], row["k"]) for row in rows()} == {
        *((op, "128", "64") for op in ("linear_cross_entropy", "linear_log_probs")),
        *((op, "96", "64") for op in ("mlp", "mlp_lora")),
        *((op, "64", "64") for op in ("qkv", "qkv_lora")),
        *(("linear_lora", *sizes) for sizes in [("64", "64"), ("96", "64"), ("64", "96")]),
    }
    assert "all current" in kgen("check app")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "flags", "sites"),
    [
        (
            LLAMA | {"model_type": "gemma2"},
            "--no-lora",
            "capped_loss capped_log_probs block mlp_gelu_tanh rope norm",
        ),
        (
            LLAMA | EXPERTS | {"model_type": "qwen3_moe"},
            "--no-lora",
            "loss log_probs experts_silu block rope norm",
        ),
        (
            LLAMA | {"model_type": "gpt_oss", "num_local_experts": 6, "num_experts_per_tok": 2},
            "",
            "loss log_probs experts_silu experts_silu_lora lora rope norm",
        ),
        (LLAMA | {"model_type": "olmo2"}, "--no-lora", "loss log_probs mlp_silu rope norm"),
        (GPT2, "--dtype FP16", "loss log_probs linear_gelu_tanh unaligned lora"),
        (
            LLAMA | {"architectures": ["LlamaModel"]},
            "--no-lora --dtype any",
            "block mlp_silu rope norm",
        ),
        ({"model_type": "vit", "num_hidden_layers": 1}, "--no-lora", "mlp_gelu"),
        (
            LLAMA | {"tie_word_embeddings": True},
            "--weights int4",
            "loss log_probs int4 lora_int4 norm block_int4 block_int4_lora mlp_silu_int4 "
            "mlp_silu_int4_lora",
        ),
        (LLAMA, "--weights fp8 --no-lora", "loss log_probs fp8 norm block_fp8 mlp_silu_fp8"),
    ],
)
def test_each_case_fits_a_module_and_each_module_a_case(adopt, config, flags, sites):
    adopt(config, f"{flags} --tokens 1-8192")
    assert adoption().sites == tuple(sites.split())
    targets = [Target(Path(spec.name), spec) for spec in {*adoption().modules.values()}]
    sheet = read_sheet(Path("app/cases.csv"))
    assert not sheet.ignored_columns and plan_jobs(targets, sheet.cases)[1] == []
    if config.get("model_type") == "gpt_oss":
        assert "gate_up_bias down_bias limits interleaved transposed" in {
            x.given for x in sheet.cases
        }
    elif "experts_silu" in sites:
        assert "6x8192x32x64x2" in [case.shape for case in sheet.cases]


def test_with_nothing_to_swap_there_is_still_a_swap(adopt):
    config = GPT2 | {"architectures": ["GPT2Model"], "activation_function": "mish"}
    output = adopt(config, "--no-lora")
    assert "nothing to swap" in output and "it uses mish" in output
    code = "import torch, swap; print(swap.swap(torch.nn.Linear(8, 8)))"
    done = subprocess.run([sys.executable, "-c", code], cwd="app", capture_output=True, text=True)
    assert done.stdout.startswith("Swapped 0 modules"), done.stderr


def test_a_second_adopt_says_what_it_replaces(adopt, snapshot):
    adopt(LLAMA)
    before = {path: x for path, x in snapshot().items() if path.parent.name == "app"}
    assert "Wrote" not in adopt(LLAMA) and before.items() <= snapshot().items()
    cases = Path("app/cases.csv")
    cases.write_bytes(b"\xef\xbb\xbf" + cases.read_bytes().replace(b"\n", b"\r\n"))
    output = adopt(LLAMA | {"vocab_size": 256}, "--no-lora --force")
    assert "in place of: kgen adopt" in output and "Replaced app/cases.csv" in output
    assert "no longer uses app/linear_lora_bf16.py" in output and rows()[0]["n"] == "256"


@pytest.mark.parametrize("name", ["swap.py", "cases.csv", "_kgen_swap.py", "mlp_bf16.py"])
@pytest.mark.parametrize("is_foreign", [False, True], ids=["edited", "foreign"])
def test_a_users_file_is_kept_unless_forced(adopt, kgen, snapshot, name, is_foreign):
    adopt(LLAMA, "--no-lora")
    path = Path("app", name)
    path.write_text("mine = 1\n" if is_foreign else f"{path.read_text()}mine = 1\n")
    before = snapshot()
    if name == "_kgen_swap.py" and not is_foreign:  # Nothing needs it rewritten.
        kgen("adopt model -o app --tokens 64")
        assert "mine = 1" in path.read_text()
        return
    output = kgen("adopt model -o app --tokens 64", 1)
    assert name in output and "--force" in output and snapshot() == before
    kgen("adopt model/config.json -o app --tokens 64 --force")
    assert "mine = 1" not in path.read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Cannot read a config"),
        ("[]", "Cannot read a config"),
        ('{"hidden_size": 8}', "model_type"),
        ('{"model_type": "no_such"}', "no_such"),
        (json.dumps(LLAMA | {"architectures": ["logging"]}), "has no model 'logging'"),
        (json.dumps(LLAMA | {"hidden_act": "no_such"}), "its hidden_act is 'no_such'"),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}', "kgen runs none"),
    ],
)
def test_a_config_that_cannot_be_built_writes_nothing(kgen, snapshot, text, message):
    Path("model").mkdir()
    Path("model/config.json").write_text(text)
    Path("model/own.py").write_text("open('ran', 'w')")
    before = snapshot()
    assert message in kgen("adopt model", 1) and snapshot() == before


def test_a_config_with_a_bom_is_refused_as_transformers_would(kgen):
    text = json.dumps(LLAMA, indent=1).replace("\n", "\r\n")
    Path("config.json").write_bytes(text.encode("utf-8-sig"))
    assert "UTF-8 BOM" in kgen("adopt config.json", 1)
    Path("config.json").write_bytes(text.encode())
    assert "LlamaForCausalLM has these sites" in kgen("adopt config.json --no-lora")


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("./gone", 1, "no file or folder"),
        ("gone.json", 1, "no file or folder"),
        (".", 1, "holds no config.json"),
        ("nobody/nothing", 1, "Cannot read a config from nobody/nothing"),
        ("", 2, "Give one MODEL, or --script"),
        ("a b", 2, "Give one MODEL, or --script"),
        ("train.py", 2, "Write --script train.py"),
        ("--script gone.py", 2, "does not exist"),
        (". --cpu numpy", 2, "--cpu is one of"),
        (". --dtype int8", 2, "--dtype is one of"),
        (". --weights int3", 2, "--weights is one of"),
        (". --tokens 0", 2, "--tokens"),
        (". --tokens 9-1", 2, "Write 1-9"),
        (". --tokens 1-", 2, "such as 1-8192"),
    ],
)
def test_bad_arguments_write_nothing(kgen, snapshot, monkeypatch, arguments, exit_code, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert message in kgen(f"adopt {arguments}", exit_code) and not snapshot()


def test_the_cases_are_calls_that_swap_fuses(adopt):
    output = adopt(LLAMA | {"hidden_size": 576}, "--no-lora")
    assert "lm_head, from 10923 tokens" in output
    of_a_block = ["1", "16", "256", "2048", "16384", "32768"]
    assert [row["m"] for row in rows()] == ["10923", "16384", "32768", *3 * of_a_block]


@pytest.mark.parametrize(
    ("stored", "flags", "dtype"),
    [
        ("float16", "", "fp16"),
        ("float16", "--dtype bf16", "bf16"),
        ("float32", "", "bf16"),
        ("float32", "--weights int8", "fp32"),
    ],
)
def test_the_dtype_follows_the_config(adopt, stored, flags, dtype):
    assert f"products in {dtype}" in adopt(LLAMA | {"dtype": stored}, f"--no-lora {flags}")
    assert adoption().dtype == dtype


@pytest.mark.parametrize("folder", ["app/ops", "pytest", "json", "my-ops", "class", "../ops"])
def test_the_printed_import_works(kgen, tmp_path, monkeypatch, folder):
    """An installed package hides a folder of its name, as transformers' `kernels` does."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("config.json").write_text(json.dumps(LLAMA | {"architectures": ["LlamaModel"]}))
    output = kgen(f"adopt config.json --no-lora -o {folder}")
    Path(folder, "swap.py").write_text("swap = 'found'")  # The real one imports torch.
    *lines, _ = output.partition("In your code:\n")[2].splitlines()
    code = "\n".join([*map(str.strip, lines), "print(swap)"])
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "found\n", done.stderr


def test_without_shims_and_for_the_cpu(adopt, kgen):
    adopt(LLAMA | {"architectures": ["LlamaModel"]}, "--no-lora --no-shim --cpu torch")
    assert not [*Path("app").glob("*precompile.py")] and "all current" in kgen("check app")
    assert read_stamped(Path("app/mlp_bf16.py")).recipe.spec.cpu == "torch"
