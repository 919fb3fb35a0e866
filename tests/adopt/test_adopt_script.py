"""`kgen adopt --script`, as a user runs it: one command, one `git apply` and one line."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

PROGRAMS = Path(__file__).with_name("programs")
INTERPRETER = Path(__file__).parents[1] / "kernels/interpreter_patch.py"
TINY = "--vocabulary 200 --length 8 --width 32 --heads 2 --layers 1 --batch 2"
ARGS = {"gpt": TINY, "llama": f"{TINY} --kv-heads 1"}
ARGS |= {"recommender": "--items 50 --width 32 --layers 2 --rows 64"}
SWAPPED = """
import atexit, runpy, torch
if not torch.cuda.is_available():
    runpy.run_path({patch!r})["apply"]()
from ops.swap import swap
atexit.register(print, swap(model, min_rows=0))
"""
# For each program, the kinds of call that are fused, and the text of the lines that adopt names.
FUSED = {
    "gpt": {
        "attention": "self.attn(self.ln_1(x))",
        "mlp_gelu": "self.mlp(self.ln_2(x))",
        "loss": "self.lm_head(self.ln(x))",
    },
    "llama": {
        "attention": "x + self.attention(",
        "rope": "def apply_rope",
        "mlp_relu_squared": "h + self.feed_forward(",
        "capped_loss": "self.output(self.norm(h))",
    },
    "recommender": {"linear_relu": "addmm(self.b, x", "linear_silu": "addmm(self.gate_b, x"},
}
SMALL = """
import torch, torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 40)

    def forward(self, tokens):
        return self.head(self.embed(tokens))

model, tokens = Model(), torch.arange(8)
"""
STEP = "F.cross_entropy(model(tokens), tokens).backward()\n"


def train(words):
    """With the kernels, in the interpreter if there is no GPU."""
    environment = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    command = [sys.executable, "-B", "train.py", *words.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [float(x) for x in re.findall(r"(?m)^loss (\S+)", done.stdout)], done.stdout


def place_of(text):
    for path in Path().glob("*.py"):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if text in line:
                return f"{path}:{number} "


def add_the_line():
    def add(found):
        lines = SWAPPED.format(patch=str(INTERPRETER)).splitlines()
        return "\n".join([found[0], *(found[1] + line for line in lines)])

    script = Path("train.py")
    script.write_text(re.sub(r"(?m)^( *)model = .*", add, script.read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_a_program_is_adopted_patched_and_trains_as_before(kgen, snapshot, name):
    shutil.copytree(PROGRAMS / name, ".", dirs_exist_ok=True)
    expected, _ = train(ARGS[name])
    before = snapshot()
    output = kgen(f"adopt --script train.py -o ops --no-shim -- {ARGS[name]}")
    assert {path: x for path, x in snapshot().items() if path.parent.name != "ops"} == before
    for text in FUSED[name].values():
        assert re.search(rf"{place_of(text)} *needs an edit: see ops/adopt.patch", output)
    assert f"for {expected[0]:.4f}, and the gradients are within" in output
    assert ("no kernel and no speed" in output) != torch.cuda.is_available()

    subprocess.run(["git", "apply", "ops/adopt.patch"], check=True)
    add_the_line()
    losses, report = train(ARGS[name])
    assert losses == pytest.approx(expected, rel=0.01) and len(losses) == 3
    assert set(re.findall(r"(\w+): [1-9]\d* fused", report)) == FUSED[name].keys()
    assert "no fused loss" not in report and "all current" in kgen("check ops")


def adopt(kgen, ending, exit_code=0):
    Path("train.py").write_text(SMALL + ending)
    return kgen("adopt --script train.py -o ops --no-shim", exit_code)


@pytest.mark.slow
def test_a_script_that_has_its_patch_and_its_line_is_adopted_again(kgen, snapshot):
    assert "with fp32 parameters, on 8 rows" in adopt(kgen, STEP)
    subprocess.run(["git", "apply", "ops/adopt.patch"], check=True)
    script = Path("train.py")
    script.write_text(
        script.read_text().replace(STEP, f"from ops.swap import swap\nswap(model)\n{STEP}")
    )
    before = snapshot()
    output = kgen("adopt --script train.py -o ops")
    assert "has its edit" in output and "git apply" not in output and snapshot() == before


WRITES = """
import logging, os, pathlib, shutil, sqlite3, tempfile, numpy, safetensors.torch
logging.basicConfig(filename="log.txt", filemode="w")
open("log.txt", "a").write("more")
shutil.rmtree("runs")
assert not os.path.exists("runs/old.pt")
os.makedirs("runs/new")
torch.save(model.state_dict(), "runs/new/draft.pt")
os.replace("runs/new/draft.pt", "best.pt")
assert torch.load("best.pt").keys() == model.state_dict().keys() and os.listdir("runs") == ["new"]
assert torch.load("best.pt", mmap=True).keys() == model.state_dict().keys()
safetensors.torch.save_file({"tokens": tokens}, "new.safetensors")
assert safetensors.torch.load_file("new.safetensors")["tokens"].equal(tokens)
numpy.save("tokens", tokens)
pathlib.Path("tokens.txt").write_text("new")
os.symlink(os.path.abspath("log.txt"), "latest")
open("latest", "w").write("through a link")
os.remove("log.txt")
sqlite3.connect("runs.db").execute("create table runs (loss)")
with tempfile.TemporaryDirectory() as folder:
    shutil.copy("tokens.txt", folder)
try:
    F.cross_entropy(model(tokens), tokens).backward()
finally:
    os.system("touch after")
"""


def test_what_the_script_writes_goes_elsewhere_and_it_stops_at_its_step(kgen, snapshot):
    Path("runs").mkdir()
    for name in "log.txt", "best.pt", "tokens.txt", "runs/old.pt":
        Path(name).write_text("precious")
    Path("train.py").write_text(SMALL + WRITES)
    before = snapshot()
    assert "One step" in kgen("adopt --script train.py -o ops --no-shim")
    assert {path: x for path, x in snapshot().items() if path.parent.name != "ops"} == before
    assert os.listdir("runs") == ["old.pt"]


ONLY_WHEN_PATCHED = "if type(model(tokens)) is not torch.Tensor: "


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("open('log', 'w'); 1 / 0", "train.py: ZeroDivisionError: division by zero. Nothing was"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(2)", "it exited with 2"),
        ("import os; os._exit(3)", "its process ended with the code 3"),
        ("", "no nn.Module with parameters was called"),
        (f"model.double()\n{STEP}", "its products run in float64"),
        (f"{ONLY_WHEN_PATCHED}1 / 0\n{STEP}", "ran unchanged, but not with its patch"),
        (f"{ONLY_WHEN_PATCHED}tokens = tokens // 2\n{STEP}", "differ by more than rounding"),
    ],
)
def test_a_script_that_fails_gets_a_message_and_nothing_is_written(kgen, ending, message):
    assert message in adopt(kgen, ending, exit_code=1) and os.listdir() == ["train.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (
            "x = model(tokens)\n(x.logsumexp(1).sum() + F.cross_entropy(x, tokens)).backward()",
            "train.py:11  left to torch: its logits also go to logsumexp. The call to write is",
        ),
        ("F.nll_loss(model(tokens).log_softmax(1), tokens).backward()", "with log_softmax"),
        (
            f"model.head = nn.Sequential(nn.TransformerEncoderLayer(16, 2), model.head)\n{STEP}",
            "left to torch: swap does not fuse torch's own transformer layers",
        ),
        (f"torch.seed(); model = Model()\n{STEP}", "No step was checked, since the script's"),
        (f"model = torch.compile(model)\n{STEP}", "uses torch.compile, which was off"),
        (
            "with torch.no_grad(): nn.Sequential(model.head, nn.ReLU())(torch.ones(3, 16))",
            "One call, with no backward pass: the results are within",
        ),
    ],
)
def test_it_says_what_it_left_and_what_it_checked(kgen, ending, message):
    assert message in adopt(kgen, ending)


MLP = "nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))"
SHARED_BY_TWO = f"""
trunk, x = {MLP}, torch.randn(8, 16)
left, right = (nn.Sequential(trunk, nn.Linear(16, 4)) for _ in range(2))
(left(x) * right(x)).sum().backward()
"""
ADDED_AFTER_A_CALL = f"""
with torch.no_grad():
    model(tokens)
model.embed = nn.Sequential(model.embed, {MLP})
{STEP}
"""
ADDED_IN_A_CALL = f"""
model.embed.register_forward_pre_hook(lambda *_: setattr(model, "late", {MLP}))
{STEP}
"""
SCRIPTED = f"model.embed = nn.Sequential(model.embed, torch.jit.script({MLP}))\n{STEP}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "row"),
    [
        (SHARED_BY_TWO, r"mlp, gelu +0 +train.py:\d+ +swapped"),
        (ADDED_AFTER_A_CALL, r"loss +head +train.py:\d+ +needs an edit"),
        (ADDED_IN_A_CALL, r"loss +head +train.py:\d+ +needs an edit"),
        (SCRIPTED, r"loss +head +train.py:\d+ +needs an edit"),
    ],
    ids=["shared by two", "added after a call", "added in a call", "scripted"],
)
def test_a_model_with_an_unusual_module_is_adopted(kgen, ending, row):
    output = adopt(kgen, ending)
    assert re.search(row, output) and "the gradients are within" in output


WITH_ADAPTERS = f"""
from peft import LoraConfig, get_peft_model
model = get_peft_model(model, LoraConfig(target_modules=["head"], init_lora_weights=False))
{STEP}
"""


@pytest.mark.slow
def test_adapters_that_a_kernel_takes_are_not_said_to_be_left(kgen):
    pytest.importorskip("peft")
    output = adopt(kgen, WITH_ADAPTERS)
    assert re.search(r"lora .* swapped", output) and "lora_A" not in output


@pytest.mark.slow
def test_a_function_that_a_library_compiles_is_not_put_down_to_the_script(kgen):
    Path("site-packages").mkdir()
    Path("site-packages/library.py").write_text("import torch\nf = torch.compile(lambda x: x)")
    ending = f"import sys\nsys.path.append('site-packages')\nimport library\n{STEP}"
    assert "torch.compile" not in adopt(kgen, ending)


QLORA = """
import transformers
sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_attention_heads=2)
config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained("wide")
nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = transformers.LlamaForCausalLM.from_pretrained("wide", quantization_config=nf4)
tokens = tokens[None].to(model.device)
model(tokens, labels=tokens).loss.backward()
"""


@pytest.mark.slow
def test_a_quantised_model_is_sent_to_the_command_that_serves_it(kgen):
    pytest.importorskip("transformers")
    pytest.importorskip("bitsandbytes")
    output = adopt(kgen, QLORA)
    assert "add `--weights nf4`" in output and "gains nothing" not in output
