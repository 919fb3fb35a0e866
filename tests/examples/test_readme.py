"""The README's commands and code, taken from its text and run in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M"
BLOCKS = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

INTERPRETER = f"""
import runpy
runpy.run_path({str(ROOT / "tests/kernels/interpreter_patch.py")!r})["apply"]()
"""
CHECKS = f"""
expected = torch.addmm(bias.double(), a.double(), b.double())
torch.testing.assert_close(y, expected.bfloat16())
assert {{"loss", "block"}} <= set(report.swapped.values()) and not report.skipped, report
report.undo()  # The interpreter is too slow for every block.

unchanged = AutoModelForCausalLM.from_pretrained({MODEL!r})
exact = AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
tokens = torch.arange(70, 102, device={DEVICE!r})[None]
small = swap(model, where=lambda name, _: name == "model.layers.0")
gradients = []
for each in model, unchanged, exact:
    each.to({DEVICE!r}).train()(tokens, labels=tokens).loss.backward()
    gradients.append(each.model.layers[0].mlp.up_proj.weight.grad.float())
ours, theirs, right = gradients
assert (ours - right).norm() <= 2 * (theirs - right).norm() < right.norm()
assert small.fused == {{"block": 1, "mlp_silu": 1}}, small
"""


def save_a_tiny_model():
    """transformers takes a folder of the model's name before it asks the hub."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=104, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(MODEL)


def expect_the_hub():
    try:
        transformers.AutoConfig.from_pretrained(MODEL)
    except OSError:
        pytest.skip("the hub does not answer")


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [save_a_tiny_model, expect_the_hub], ids=["tiny", "hub"])
def test_the_readme_runs_as_written(kgen, prepare):
    prepare()
    lines = [line for kind, text in BLOCKS if kind == "sh" for line in text.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("kgen ")]
    assert commands[0] == ["kgen", "emit", "addmm", "--bias", "row", "--dtype", "bf16"]
    for command in commands:
        kgen(shlex.join(command[1:]))

    code = "".join(text for kind, text in BLOCKS if kind == "python")
    environment = os.environ.copy()
    environment.pop("PYTHONPATH", None)  # It may lead to the checkout's own generated/.
    if DEVICE == "cpu":
        code = INTERPRETER + code.replace('"cuda"', '"cpu"')
        environment["TRITON_INTERPRET"] = "1"
    Path("readme.py").write_text(code + CHECKS)
    command = [sys.executable, "readme.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "loss: lm_head" in done.stdout
