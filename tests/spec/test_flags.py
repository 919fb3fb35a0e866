import pytest

from kgen.spec.flags import canonical_command, make_spec, parse_command
from kgen.vendor.stamp import stamp


@pytest.mark.parametrize(
    ("command", "name", "canonical"),
    [
        ("mm", "mm_bf16", "mm --dtype bf16"),
        ("MM --dtype Half", "mm_fp16", "mm --dtype fp16"),
        ("bmm --dtype ANY", "bmm", "bmm --dtype any"),
        ("addmm --dtype float32", "addmm_fp32", "addmm --bias any --dtype fp32"),
        (
            "addmm --dtype=torch.bfloat16 --bias Mx1",
            "addmm_row_bf16",
            "addmm --bias row --dtype bf16",
        ),
        ("addmm --bias 1xN", "addmm_column_bf16", "addmm --bias column --dtype bf16"),
        ("baddbmm --bias MXN", "baddbmm_full_bf16", "baddbmm --bias full --dtype bf16"),
        ("linear --bias column", "linear_bf16", "linear --dtype bf16"),
        (
            "linear --batch-invariant --no-backward --activation GELU_tanh",
            "linear_gelu_tanh_bf16",
            "linear --dtype bf16 --activation gelu_tanh --no-backward --batch-invariant",
        ),
        (
            "mm --no-shim --shared --cpu Torch",
            "mm_bf16",
            "mm --dtype bf16 --cpu torch --shared --no-shim",
        ),
        (
            "linear --activation gelu --weights INT4",
            "linear_int4_gelu_bf16",
            "linear --weights int4 --dtype bf16 --activation gelu",
        ),
        (
            "linear --activation gelu --lora --weights int4",
            "linear_int4_lora_gelu_bf16",
            "linear --weights int4 --lora --dtype bf16 --activation gelu",
        ),
        ("scaled_mm --math FP8", "scaled_mm_fp8_bf16", "scaled_mm --math fp8 --dtype bf16"),
        (
            "mlp --math int8 --lora --weights int8",
            "mlp_int8_lora_math_int8_bf16",
            "mlp --weights int8 --lora --math int8 --dtype bf16",
        ),
        ("mul_relu", "mul_relu_bf16", "mul_relu --dtype bf16"),
        (
            "pointwise --name gate --input y:Mx1 --epilogue 'relu( (x*y) )'",
            "gate",
            'pointwise --dtype bf16 --epilogue "relu(x * y)" --input y:row --name gate',
        ),
    ],
)
def test_every_spelling_gives_one_spec(command, name, canonical):
    spec = parse_command(command)
    assert spec.name == name
    assert canonical_command(spec) == f"kgen emit {canonical}"
    assert parse_command(canonical_command(spec)) == spec


def test_default_bias():
    biases = [make_spec(op).bias for op in ("mm", "addmm", "baddbmm", "linear", "swiglu")]
    assert biases == [None, "any", "any", "column", None]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("adddmm", "Did you mean addmm?"),
        ("mm --dtype int8", "bf16, fp16, fp32, any"),
        ("mm --activation tanh", "relu, gelu, gelu_tanh, silu"),
        ("addmm --bias col", "row (M, 1), column (N,), full (M, N), any"),
        ("addmm --bias ''", "got ''"),
        ("mm --cpu numpy", "--cpu is one of torch"),
        ("mm --bias row", "mm takes no --bias"),
        ("swiglu --bias column", "swiglu takes no --bias"),
        ("linear --bias row", "kgen emit addmm --bias row"),
        ("linear --bias any", "(N,)"),
        ("swiglu --epilogue x --name f", "swiglu takes no --epilogue"),
        ("mul_relu --epilogue x --name f", "mul_relu takes no --epilogue"),
        ("mul_relu --batch-invariant", "mul_relu takes no --batch-invariant"),
        ("pointwise --activation relu", "pointwise takes no --activation"),
        ("pointwise --name f", "needs --epilogue"),
        ("pointwise --epilogue 'x * 2'", "needs --name"),
        ("mm --epilogue 'x * 2'", "needs --name"),
        ("mm --weights int4", "mm takes no --weights"),
        ("linear --weights fp4", "fp8, int8, int4, nf4"),
        ("linear --weights fp8 --batch-invariant", "exclude each other"),
        ("linear --weights fp8 --name f --epilogue x*scale --input scale:column", "an argument"),
        ("linear --weights fp8 --name quantize", "already used"),
        ("swiglu --lora", "swiglu takes no --lora"),
        ("linear --lora --batch-invariant", "exclude each other"),
        ("mm --math int8", "mm takes no --math"),
        ("experts --math fp8", "emit one of: scaled_mm, linear, mlp, qkv"),
        ("linear --math int4", "--math is one of int8, fp8"),
        ("linear --math int8 --batch-invariant", "--math and --batch-invariant exclude"),
        ("mlp --math int8 --weights fp8", "or --weights int8, not --weights fp8"),
        ("scaled_mm", "--math int8 or --math fp8"),
        ("scaled_mm --math int8 --dtype any", "scaled_mm takes no --dtype any"),
        ("scaled_mm --math int8 --bias row", "scaled_mm takes no --bias"),
        ("scaled_mm --math int8 --weights int8", "scaled_mm takes no --weights"),
        ("scaled_mm --math int8 --batch-invariant", "scaled_mm takes no --batch-invariant"),
        ("scaled_mm --math fp8 --name f --epilogue x*scale_a --input scale_a:row", "an argument"),
        ("mm --input y:row", "needs an --epilogue"),
        ("mm --activation relu --epilogue x --name f", "exclude each other"),
    ],
)
def test_senseless_flags_are_usage_errors(kgen, snapshot, command, message):
    assert message in kgen(f"emit {command}", exit_code=2)
    assert not snapshot()


def test_an_input_named_encoding_declares_no_encoding():
    spec = parse_command("mm --name f --epilogue 'x + encoding' --input encoding:full")
    compile(stamp(spec, "pass\n").encode(), "f.py", "exec")
    assert parse_command(canonical_command(spec)) == spec
