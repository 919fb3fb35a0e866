"""The guides to QLoRA and to serving, taken from their text and run on a tiny model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M"
INTERPRETER = f"""
import runpy
runpy.run_path({str(ROOT / "tests/kernels/interpreter_patch.py")!r})["apply"]()
"""
# The interpreter has time for only a few tokens.
ON_THE_CPU = {
    '"cuda"': '"cpu"',
    "max_steps=3": "max_steps=1, use_cpu=True, per_device_train_batch_size=2",
    "(10 + 37 * i % 200)": "(1 + i % 2)",
    "max_new_tokens=8": "max_new_tokens=2",
}


def save_a_tiny_model():
    """transformers takes a folder of the model's name before it asks the hub."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=16, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(MODEL)
    words = [
        "unknown",
        "start",
        "end",
        "One",
        "more",
        "word.",
        "The",
        "capital",
        "of",
        "France",
        "is",
    ]
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(words)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end")
    wrapped.save_pretrained(MODEL)


def run(code):
    environment = os.environ.copy()
    if not torch.cuda.is_available():
        for written, smaller in ON_THE_CPU.items():
            code = code.replace(written, smaller)
        code, environment["TRITON_INTERPRET"] = INTERPRETER + code, "1"
    Path("guide.py").write_text(code)
    command = [sys.executable, "guide.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "guide, library", [("qlora.md", "bitsandbytes"), ("serve.md", "compressed_tensors")]
)
def test_the_guide_runs_and_its_blocks_are_fused(kgen, guide, library):
    pytest.importorskip(library)
    save_a_tiny_model()
    text = (ROOT / "docs/guides" / guide).read_text("utf-8")
    for part in re.split(r"^kgen ", text, flags=re.MULTILINE)[1:]:  # A command, and its code.
        kgen(part.partition("\n")[0])
        output = run("".join(re.findall(r"```python\n(.*?)```", part, re.DOTALL)))
    for kind in "block", "mlp_silu":
        assert re.search(rf"{kind}: [1-9]\d* fused\n(?!    )", output), output
