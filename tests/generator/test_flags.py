import shlex

import pytest

from kgen.errors import UsageError
from kgen.spec.flags import canonical_command, make_spec, parse_command
from kgen.spec.names import check_rendered_names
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
        ("mm --bias row", "mm takes no --bias"),
        ("swiglu --bias column", "swiglu takes no --bias"),
        ("linear --bias row", "kgen emit addmm --bias row"),
        ("linear --bias any", "(N,)"),
        ("swiglu --activation relu", "swiglu takes no --activation"),
        ("mul_relu --epilogue x --name f", "mul_relu takes no --epilogue"),
        ("mul_relu --batch-invariant", "mul_relu takes no --batch-invariant"),
        ("pointwise --activation relu", "pointwise takes no --activation"),
        ("pointwise --name f", "needs --epilogue"),
        ("pointwise --epilogue 'x * 2'", "needs --name"),
        ("mm --epilogue 'x * 2'", "needs --name"),
        ("mm --input y:row", "needs an --epilogue"),
        ("mm --activation relu --epilogue x --name f", "exclude each other"),
    ],
)
def test_senseless_flags_are_usage_errors(kgen, snapshot, command, message):
    assert message in kgen(f"emit {command}", exit_code=2)
    assert not snapshot()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("torch", "would hide the module"),
        ("numpy", "would hide the module"),
        ("random", "would hide the module"),
        ("class", "is a Python keyword"),
        ("none", "its layer `None` is a Python keyword"),
        ("max", "builtin"),
        ("value_error", "its layer `ValueError`"),
        ("tl", "already used in the module"),
        ("weight", "already used in the module"),
        ("precompile", "already used in the precompile shim"),
        ("mm_precompile", "kept for shims"),
        ("n" * 65, "at most 64"),
        *(
            (name, "must be a Python identifier")
            for name in ("2fast", "_own", "", "naïve", "f.py", "../up", "a'b", "f\n", "$(touch x)")
        ),
    ],
)
def test_bad_names_are_refused_with_the_reason(kgen, snapshot, name, reason):
    assert reason in kgen(f"emit linear --no-backward --name {shlex.quote(name)}", exit_code=2)
    assert not snapshot()


@pytest.mark.parametrize(
    "other_code",
    [
        "import os as fast",
        "from os import fast",
        "slow, fast = 1, 2",
        "class fast: ...",
        "if True:\n    fast = 1",
        "def forward(fast):\n    return fast(1)",
    ],
)
def test_a_name_may_not_meet_another_in_the_rendered_code(other_code):
    spec, function = make_spec("mm", name="fast"), "def fast(): ...\n"
    check_rendered_names(spec, f"{function}def other(fast):\n    return fast + 1", "")
    with pytest.raises(UsageError, match="already used in the module"):
        check_rendered_names(spec, function + other_code, "")


@pytest.mark.parametrize(
    ("op", "taken", "free"),
    [
        ("mm", "input mat2 out out_dtype fused", "alpha beta bias"),
        ("addmm", "input mat1 mat2 alpha beta out", "weight bias"),
        ("linear", "input weight bias out_dtype self", "alpha out"),
        ("pointwise", "fused", "weight out alpha"),
    ],
)
def test_an_input_may_not_take_an_arguments_name(op, taken, free):
    def make(name):
        return make_spec(op, name="fused", expression=f"x * {name}", inputs=[f"{name}:row"])

    for name in taken.split():
        with pytest.raises(UsageError, match=name):
            make(name)
    for name in free.split():
        assert make(name).inputs == (f"{name}:row",)


def test_an_input_named_encoding_declares_no_encoding():
    spec = parse_command("mm --name f --epilogue 'x + encoding' --input encoding:full")
    compile(stamp(spec, "pass\n").encode(), "f.py", "exec")
    assert parse_command(canonical_command(spec)) == spec
