"""Reading shapes and CSV files, and pairing their cases with modules."""

from pathlib import Path

import pytest

from kgen.cases.case import Case, parse_shape
from kgen.cases.jobs import Target
from kgen.cases.sheet import read_sheet
from kgen.cli.options import select_jobs
from kgen.errors import UsageError
from kgen.spec.flags import parse_command


@pytest.fixture
def sheet(tmp_path):
    def write(content):
        path = tmp_path / "cases.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def targets(*commands):
    return [Target(Path(f"{spec.name}.py"), spec) for spec in map(parse_command, commands)]


def test_a_shape_has_two_three_or_four_sizes():
    assert parse_shape("2,3") == Case(m=2, n=3)
    assert parse_shape("2x3X4") == Case(m=2, n=3, k=4)
    assert parse_shape("5, 2, 3, 4") == Case(batch=5, m=2, n=3, k=4)


@pytest.mark.parametrize(
    "text", ["8", "1,2,3,4,5,6", "0,8,8", "-1,8,8", "8,,8", "1-9,8,8", "8,8," + "9" * 5000]
)
def test_a_bad_shape_is_refused(text):
    with pytest.raises(UsageError, match="--shape"):
        parse_shape(text)


def test_optional_columns_take_any_spelling_and_others_are_named(sheet):
    found = read_sheet(sheet("B,m,n,k,Layout,DType,Bias,Notes\n2,3,4,5,nt,Half,Mx1,hot"))
    assert found == ([Case(3, 4, 5, 2, "NT", dtype="fp16", bias="row")], ["notes"])


def test_a_scans_columns_are_known_and_rows_that_differ_only_there_are_one_case(sheet):
    found = read_sheet(sheet("m,n,k,grads,count,flops\n3,4,5,none,1,120\n3,4,5,input,2,480"))
    assert found == ([Case(3, 4, 5)], [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n\n1,4.096,8", "line 3: in column n, '4.096' is not a size"),
        ("m,n\n8,8", "no column k"),
        ("m,n,k\n8,8,8".encode("utf-16"), "Save it as CSV UTF-8"),
        pytest.param("m,n,k\n" + "8,8,8\n" * 200_000, "over 1 MB", id="huge"),
    ],
)
def test_a_bad_sheet_gets_its_line_and_cause(sheet, content, message):
    with pytest.raises(UsageError, match=message):
        read_sheet(sheet(content))


def test_rows_go_to_the_modules_that_fit_and_the_rest_are_reported(sheet):
    path = sheet(
        "op,dtype,bias,batch,m,n,k\n"
        "addmm,fp16,row,,1,8,8\n"
        "linear_gelu,,,,2,8,8\n"
        ",bf16,,,3,8,8\n"
        "mm,,,,4,8,8\n"
        ",,,7,5,8,8\n"
        "linear_gelu,fp32,,,6,8,8\n"
    )
    files = targets("addmm --dtype any", "linear --activation gelu --name mlp", "mul_relu")
    jobs, skipped = select_jobs(files, cases=path, bias="full")
    assert [job.label for job in jobs] == [
        "addmm 1x8x8 NN fp16 row",
        "mlp 2x8x8 NT",
        "addmm 3x8x8 NN bf16 full",
        "mlp 3x8x8 NT",
    ]
    causes = ["line 5: addmm is not the op mm", "line 6: addmm takes M,N,K", "mlp takes no fp32"]
    for line, cause in zip(skipped, [*causes, "mul_relu_bf16.py: no case fits"], strict=True):
        assert cause in line


def test_every_kind_of_op_has_default_shapes():
    files = targets("mm", "bmm", "mul_relu")
    jobs, skipped = select_jobs(files)
    assert {job.target for job in jobs} == set(files) and not skipped
