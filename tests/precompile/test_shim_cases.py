"""A shim takes its shapes from a table of cases."""

import itertools
import re
from unittest import mock

import pytest
from shim_probes import GENERATED, command, planned, shim_of

from kgen.cases.jobs import misfit
from kgen.cases.sheet import read_sheet
from kgen.vendor.files import read_spec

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


@pytest.fixture
def plan(apart):
    return lambda name, *shapes, **flags: apart(planned, name, shapes, gpu="h100", **flags)


@pytest.mark.parametrize(
    ("content", "name", "shape", "from_row", "beside"),
    [
        (ADOPTED, "linear_cross_entropy_bf16", "200,320,256", {"no_bias": True}, {}),
        (ADOPTED, "swiglu_bf16", "16,64,128", {}, {"backward": True}),
        (ADOPTED, "linear_gelu_tanh_bf16", "16,64,128", {"layout": "NN"}, {}),
        (ADOPTED, "linear_lora_bf16", "16,64,128", {"no_bias": True}, {"rank": 8}),
        (ADOPTED, "linear_int4_lora_bf16", "16,64,576", {"no_bias": 1, "scales": 64}, {"rank": 8}),
        (SCANNED, "addmm_fp32", "64,32,48", {"layout": "NT", "bias": "row"}, {}),
        (SCANNED, "addmm_fp32", "64,32,48", {"layout": "NT"}, {"no_bias": True}),
        (SCANNED, "baddbmm", "3,64,32,48", {"layout": "TN", "bias": "full", "dtype": "fp16"}, {}),
        (SCANNED, "grouped_mm_bf16", "4,200,320,256", {"layout": "NT"}, {}),
        (SCANNED, "linear_fp8_bf16", "64,32,48", {"no_bias": True}, {}),
        ("m,n\n64,128", "mul_relu_bf16", "64,128", {}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) and "," not in value else "",
)
def test_a_row_plans_what_its_flags_would(plan, table, content, name, shape, from_row, beside):
    expected = plan(name, shape, **from_row, **beside)
    assert expected and plan(name, cases=table(content), **beside) == expected


def test_each_row_of_experts_has_its_own_top(plan, table):
    expected = plan("experts_bf16", "4,200,320,256", top=2)
    expected |= plan("experts_bf16", "8,40,64,64", top=3)
    assert plan("experts_bf16", cases=table(ADOPTED)) == expected


def test_rows_that_differ_only_in_m_are_one_range(plan, table, form):
    name = form("linear_bf16")
    cases = table("m,n,k,bias\n32,64,64,column\n16,64,64,column\n1,64,64,none")
    expected = plan(name, "16-32,64,64") | plan(name, "1,64,64", no_bias=True)
    assert plan(name, cases=cases) == expected
    assert plan(name, "16,64,64", "32,64,64") < plan(name, "16-32,64,64")


def test_a_flag_fills_the_empty_cells_and_serves_the_shapes(plan, table):
    cases = [table("m,n,k,layout\n16,64,64,NT"), table("m,n,k,layout\n1,64,64,", "more.csv")]
    expected = plan("mm_bf16", "16,64,64", layout="NT")
    expected |= plan("mm_bf16", "1,64,64", "17,24,40", layout="TN")
    assert plan("mm_bf16", "17,24,40", cases=cases, layout="TN") == expected


def fitting(name, path):
    shim = shim_of(name)._shim
    return [shim.fits(row) for row in shim.load.__globals__["_read_table"](path)]


@pytest.mark.parametrize("name", [x.stem[:-11] for x in sorted(GENERATED.glob("*_precompile.py"))])
def test_it_takes_the_rows_that_bench_does(apart, table, name):
    spec = read_spec(GENERATED / f"{name}.py")
    ops = ["", "mm", "linear", "linear_gelu_tanh", spec.op.name, spec.function.upper(), spec.name]
    biases = ["", "none", "row", "column", "full"]
    sizes = ["8,,", "12,,", ",,", ",1,", "8,1,", "8,4,", "8,4,2", "8,1,2", "8,,2"]
    rows = itertools.product(ops, ["", "bf16", "fp16", "fp32"], biases, sizes)
    path = table("op,dtype,bias,k,batch,top,m,n\n" + "".join(f"{','.join(x)},8,8\n" for x in rows))
    expected = [misfit(spec, case) is None for case in read_sheet(path).cases]
    assert any(expected) and apart(fitting, name, path) == expected


def test_a_named_module_takes_the_rows_of_its_maths(apart, kgen, table, tmp_path):
    kgen("emit linear --activation gelu --name mlp -o .")
    path = table("op,m,n,k\nlinear_gelu,8,8,8\nMLP,8,8,8\nlinear,8,8,8")
    assert apart(fitting, tmp_path / "mlp", path) == [True, True, False]


def test_the_command_says_how_many_rows_it_passed_over(apart, table, cache):
    outcome = apart(command, "swiglu_bf16", f"--gpu h100 --cases {table(ADOPTED)} --check")
    assert outcome[:2] == (1, f"{cache}\n") and "passed over 6 of 7 rows" in outcome.err


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffOP,M,N,K,Layout,DType\r\nMM,16,4096,768,nt,BF16\r\n,,,,,\r\n\r\n",
        "sep=;\nm;n;k;layout;dtype\n16,0;4096,00;768;NT;torch.bfloat16",
        "Our shapes, by layer\n\n layout, k , n , m ,b\n NT, 768 , 4096.0 , 16 ,1",
        'm,n,k,layout\r16, "4,096",768,NT\r',
        "m\tn\tk\tlayout\n# decode\n16\t4\u202f096\t768\tNT",
    ],
)
def test_spreadsheet_spellings_give_the_same_kernels(plan, table, content):
    assert plan("mm_bf16", cases=table(content)) == plan("mm_bf16", "16,4096,768", layout="NT")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SCANNED, r"no row of .*cases.csv fits mm_bf16 in op, dtype, bias and sizes \(m,n,k\)"),
        ("m,n,k\n", "no row of"),
        ("m,n,k\n\n1,4.096,8", "line 3: n takes a whole number from 1 up; got '4.096'"),
        ("m,n,k\n1,4,096,8", "line 2: more cells than the header"),
        ("m,n,k\n,8,8", "line 2: m takes a whole number"),
        ("m,n,k\n8,8,0", "line 2: k takes a whole number"),
        ("m,n,k,dtype\n8,8,8,int8", "line 2: dtype takes bf16, fp16, fp32; got 'int8'"),
        ("m,n,k,layout\n8,8,8,N", "line 2: layout takes NN, NT, TN, TT"),
        ("suite,m,n,k\na,8,8,8\nTotal,8,8,8", "line 3: a row of totals"),
        ("m,n,k,K\n8,8,8,9", "column k twice"),
        ("8,8,8", "a header that names m and n"),
        ("m,n,k\n8,8,8".encode("utf-16"), "CSV UTF-8"),
        ("m,n,k,suite\n8,8,8,café".encode("latin-1"), "is not UTF-8 text"),
        pytest.param("m,n,k\n8,8," + "8" * 200_000, "line 2: field larger", id="huge cell"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(apart, table, content, message):
    outcome = apart(command, "mm_bf16", f"--gpu h100 --cases {table(content)}")
    assert outcome[:2] == (2, "") and re.search(message, outcome.err)
    assert "planning" not in outcome.err


def refusal_with_no_call_made(name, shapes, **flags):
    shim = shim_of(name)._shim
    shim.calls = mock.Mock(side_effect=AssertionError("calls were made"))
    with pytest.raises(ValueError) as raised:
        shim.precompile(shapes, gpu="h100", **flags)
    return str(raised.value)


@pytest.mark.parametrize("name", ["linear_bf16", "linear_cross_entropy_bf16"])
def test_the_limit_on_calls_holds_for_all_rows_tables_and_shapes_together(apart, table, name):
    def ranges(widths):
        return "m,n,k\n" + "".join(f"{m},{64 * n},64\n" for n in widths for m in (1, 8192))

    whole = table(ranges(range(1, 201)))
    assert "limit of 100,000" in apart(refusal_with_no_call_made, name, [], cases=whole)
    parts = [table(ranges(range(n, n + 50)), f"{n}.csv") for n in (1, 51)]
    shapes = [f"1-8192,{64 * n},64" for n in range(101, 201)]
    assert "limit of 100,000" in apart(refusal_with_no_call_made, name, shapes, cases=parts)


def test_a_missing_table_is_named(apart, tmp_path):
    outcome = apart(command, "mm_bf16", f"--gpu h100 --cases {tmp_path / 'gone.csv'}")
    assert outcome[:2] == (1, "") and "gone.csv" in outcome.err
