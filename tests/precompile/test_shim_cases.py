"""A shim takes its shapes from a table of cases."""

import itertools
from unittest import mock

import pytest
import torch
from shim_modules import COMMAND_OF, family_of, spec_of
from shim_probes import command, planned

from kgen.cases.jobs import misfit
from kgen.cases.sheet import read_sheet
from kgen.runtime.precompile.flags import _checked_flags, _flag_rules
from kgen.runtime.precompile.rows import _row_fits
from kgen.runtime.precompile.sampling import _all_samples
from kgen.runtime.table import _parse_table

ADOPTED = """op,m,n,k,batch,top,layout,dtype,bias
linear_cross_entropy,200,320,256,,,NT,bf16,none
swiglu,16,64,128,,,NT,bf16,
linear_gelu_tanh,16,64,128,,,NN,bf16,column
experts,200,320,256,4,2,,bf16,
experts,40,64,64,8,3,,bf16,
linear_lora,16,64,128,,,NT,bf16,none
linear_int4_lora,16,64,576,,,NT,bf16,none
"""
SCANNED = """op,batch,m,n,k,layout,dtype,bias,grads,count,flops
addmm,,64,32,48,NT,fp32,row,none,2,393216
baddbmm,3,64,32,48,TN,fp16,full,batch1,1,1179648
grouped_mm,4,200,320,256,NT,bf16,none,mat_a mat_b,1,98304000
linear,,64,32,48,NT,bf16,none,input,1,393216
"""


@pytest.fixture
def table(tmp_path):
    def write(content, name="cases.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def plan(name, *shapes, cases=(), **keywords):
    """Each call that the shim would make, as all that its module can see of it."""
    family = family_of(name)
    common = {x: keywords.pop(x) for x in _flag_rules(family.facts) if x in keywords}
    family, flags = family.with_flags(**keywords), _checked_flags(family.facts, **common)
    return {
        (described(call.trainable), described(call.others), tuple(sample.flags.grads))
        for sample in _all_samples(family, flags, shapes, cases)
        for call in family.calls(sample)
    }


def described(arguments):
    return frozenset(
        (name, (x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x)
        for name, x in arguments.items()
    )


@pytest.mark.parametrize(
    ("content", "name", "shape", "from_row", "beside"),
    [
        (ADOPTED, "linear_cross_entropy_bf16", "200,320,256", {"no_bias": True}, {}),
        (ADOPTED, "swiglu_bf16", "16,64,128", {}, {"backward": True}),
        (ADOPTED, "linear_gelu_tanh_bf16", "16,64,128", {"layout": "NN"}, {}),
        (ADOPTED, "linear_lora_bf16", "16,64,128", {"no_bias": True}, {"rank": 8}),
        (ADOPTED, "linear_int4_lora_bf16", "16,64,576", {"no_bias": 1, "scales": 64}, {"rank": 8}),
        (SCANNED, "addmm_fp32", "64,32,48", {"layout": "NT", "bias": "row"}, {}),
        (SCANNED, "addmm_fp32", "64,32,48", {"layout": "NT", "bias": "row"}, {"no_bias": True}),
        (SCANNED, "baddbmm", "3,64,32,48", {"layout": "TN", "bias": "full", "dtype": "fp16"}, {}),
        (SCANNED, "grouped_mm_bf16", "4,200,320,256", {"layout": "NT"}, {}),
        (SCANNED, "linear_fp8_bf16", "64,32,48", {"no_bias": True}, {}),
        ("m,n\n64,128", "mul_relu_bf16", "64,128", {}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) and "," not in value else "",
)
def test_a_row_plans_what_its_flags_would(table, content, name, shape, from_row, beside):
    expected = plan(name, shape, **from_row, **beside)
    assert expected and plan(name, cases=[table(content)], **beside) == expected


def test_each_row_of_experts_has_its_own_top(table):
    expected = plan("experts_bf16", "4,200,320,256", top=2)
    expected |= plan("experts_bf16", "8,40,64,64", top=3)
    assert plan("experts_bf16", cases=[table(ADOPTED)]) == expected


def test_rows_that_differ_only_in_m_are_one_range(apart, table, form):
    def kernels(*shapes, **flags):
        return apart(planned, form("linear_bf16"), shapes, gpu="h100", **flags)

    cases = table("m,n,k,bias\n32,64,64,column\n16,64,64,column\n1,64,64,none")
    assert kernels(cases=cases) == kernels("16-32,64,64") | kernels("1,64,64", no_bias=True)
    assert kernels("16,64,64", "32,64,64") < kernels("16-32,64,64")


def test_a_flag_fills_the_empty_cells_and_serves_the_shapes(table):
    cases = [table("m,n,k,layout\n16,64,64,NT"), table("m,n,k,layout\n1,64,64,", "more.csv")]
    expected = plan("mm_bf16", "16,64,64", layout="NT")
    expected |= plan("mm_bf16", "1,64,64", "17,24,40", layout="TN")
    assert plan("mm_bf16", "17,24,40", cases=cases, layout="TN") == expected


def fitting(name, path):
    family = family_of(name)
    return [_row_fits(row, family) for row in _parse_table(path, path.read_text()).rows.values()]


@pytest.mark.parametrize("name", COMMAND_OF)
def test_it_takes_the_rows_that_bench_does(table, name):
    spec = spec_of(name)
    ops = ["", "mm", "linear", "linear_gelu_tanh", spec.op.name, spec.function.upper(), spec.name]
    biases = ["", "none", "row", "column", "full"]
    sizes = ["8,,", "12,,", "64,,", ",,", ",1,", "8,1,", "8,4,", "8,4,2", "8,1,2", "8,,2"]
    rows = itertools.product(ops, ["", "bf16", "fp16", "fp32"], biases, sizes)
    path = table("op,dtype,bias,k,batch,top,m,n\n" + "".join(f"{','.join(x)},8,64\n" for x in rows))
    expected = [misfit(spec, case) is None for case in read_sheet(path).cases]
    assert any(expected) and fitting(name, path) == expected


def test_a_named_module_takes_the_rows_of_its_maths(table):
    path = table("op,m,n,k\nlinear_gelu,8,8,8\nMLP,8,8,8\nlinear,8,8,8")
    assert fitting("mlp", path) == [True, True, False]


def test_the_command_says_how_many_rows_it_passed_over(apart, table, cache):
    outcome = apart(command, "swiglu_bf16", f"--gpu h100 --cases {table(ADOPTED)} --check")
    assert outcome[:2] == (1, f"{cache}\n") and "passed over 6 of 7 rows" in outcome.err


def test_a_spreadsheets_spellings_give_the_same_calls(table):
    path = table("\ufeffOur shapes\r\nOP;M;N;K;Layout;b\r\nMM;16,0;+4096;768;nt;1\r\n;;;;;\r\n")
    assert plan("mm_bf16", cases=[path]) == plan("mm_bf16", "16,4096,768", layout="NT")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SCANNED, "cases.csv fits mm_bf16 in op, dtype, bias and sizes (m,n,k)"),
        ("m,n,k\n\n1,4.096,8", "cases.csv, line 3: in column n, '4.096' is not a size"),
        ("m,n,k\n8,8,8".encode("utf-16"), "is not UTF-8 text"),
        ("m,n,k\n2000000000,2000000000,8", "too large for any GPU"),
    ],
    ids=["no row fits", "a bad cell", "UTF-16", "too large"],
)
def test_a_bad_table_is_refused_with_its_cause(apart, table, content, message):
    outcome = apart(command, "mm_bf16", f"--gpu h100 --cases {table(content)}")
    assert outcome[:2] == (2, "") and message in outcome.err
    assert "planning" not in outcome.err


@pytest.mark.parametrize("name", ["linear_bf16", "linear_cross_entropy_bf16"])
def test_the_limit_on_calls_holds_for_all_rows_tables_and_shapes_together(table, name):
    def ranges(widths):
        return "m,n,k\n" + "".join(f"{m},{64 * n},64\n" for n in widths for m in (1, 8192))

    whole = table(ranges(range(1, 201)))
    parts = [table(ranges(range(n, n + 50)), f"{n}.csv") for n in (1, 51)]
    shapes = [f"1-8192,{64 * n},64" for n in range(101, 201)]
    never = AssertionError("the family was asked before the refusal")
    with mock.patch.object(type(family_of(name)), "requests", side_effect=never):
        with pytest.raises(ValueError, match="limit of 100,000"):
            plan(name, cases=[whole])
        with pytest.raises(ValueError, match="limit of 100,000"):
            plan(name, *shapes, cases=parts)


def test_a_missing_table_is_named(apart, tmp_path):
    outcome = apart(command, "mm_bf16", f"--gpu h100 --cases {tmp_path / 'gone.csv'}")
    assert outcome[:2] == (1, "") and "gone.csv" in outcome.err
