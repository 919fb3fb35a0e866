"""Which names a module, its function and its inputs may have."""

import shlex

import pytest

from kgen.errors import UsageError
from kgen.spec.flags import make_spec
from kgen.spec.names import check_rendered_names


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
    ],
)
def test_a_name_may_not_meet_another_in_the_rendered_code(other_code):
    spec, function = make_spec("mm", name="fast"), "def fast(): ...\n"
    check_rendered_names(spec, f"{function}def other(fast):\n    return fast + 1")
    with pytest.raises(UsageError, match="already used in the module"):
        check_rendered_names(spec, function + other_code)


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


@pytest.mark.parametrize("flags", ["--shared", "--no-shim", "--shared --no-shim"])
def test_a_name_clashes_in_every_form_of_a_module(kgen, snapshot, flags):
    assert "already used" in kgen(f"emit mul_relu --no-backward --name tl {flags}", exit_code=2)
    assert not snapshot()


def test_a_name_does_not_clash_with_the_shims_own(kgen):
    kgen("emit mul_relu --no-backward --name precompile")
