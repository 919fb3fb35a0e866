"""The reader of a table of cases, which bench, tune and the shims share."""

import pytest

from kgen.runtime.table import _parse_table, _parse_word, _table_text, _TableRow
from kgen.spec.flags import BIAS_ALIASES, DTYPE_ALIASES
from kgen.spec.variant import BIAS_SHAPES, DTYPES


@pytest.fixture
def rows_of(tmp_path):
    def read(content):
        path = tmp_path / "cases.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(_parse_table(path, _table_text(path)).rows.values())

    return read


@pytest.mark.parametrize(
    "content",
    [
        "m,n,k,layout\n16,4096,768,NT",
        "\ufeffM,N,K,Layout\r\n16,4096,768,nt\r\n,,,\r\n\r\n",
        "sep=;\nm;n;k;layout\n16,0;4096,00;768;NT",
        "Our shapes, by layer\n\n layout, k , n , m ,\n NT, 768 , 4096.0 , 16 ,",
        'm,n,k,layout\r16, "4,096",768,NT\r',
        "m\tn\tk\tlayout\n# decode\n16\t4\u202f096\t768\tNT",
        "m|n|k|layout\n+16|4\u2019096|0768|NT",
    ],
)
def test_spreadsheet_spellings_give_the_same_row(rows_of, content):
    assert rows_of(content) == [_TableRow(16, 4096, 768, layout="NT")]


def test_each_optional_column_is_read(rows_of):
    found = rows_of("OP,Groups,m,n,top,DType,Bias,suite\nMM,2,3,4,5,torch.BFloat16,Mx1,Mine")
    assert found == [
        _TableRow(3, 4, batch=2, top=5, dtype="bf16", bias="row", op="MM", suite="Mine")
    ]


@pytest.mark.parametrize(
    ("column", "words", "aliases"),
    [("dtype", DTYPES, DTYPE_ALIASES), ("bias", BIAS_SHAPES, BIAS_ALIASES)],
)
def test_a_cell_takes_each_spelling_that_emit_does(column, words, aliases):
    spellings = {word: word for word in words} | aliases
    assert {text: _parse_word(column, text) for text in spellings} == spellings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n\n1,4.096,8", "cases.csv, line 3: in column n, '4.096' is not a size"),
        ("m,n,k\n1,4.000,8", "line 2: in column n, '4.000' is not a size"),
        ("m,n,k\n1,4,096,8", "line 2: more cells than the header"),
        ("m,n,k\n,8,8", "line 2: m is empty"),
        ("m,n,k\n8,8,0", "line 2: in column k, a size must be from 1"),
        ("m,n,k,dtype\n8,8,8,int8", "line 2: a dtype is one of bf16, fp16, fp32; got 'int8'"),
        ("m,n,k,layout\n8,8,8,N", "line 2: a layout is one of NN, NT, TN, TT"),
        ("suite,m,n,k\na,8,8,8\nTotal,8,8,8", "line 3: a row of totals"),
        ("m,n,k,K\n8,8,8,9", "column k twice"),
        ("8,8,8", "no header that names the columns m and n"),
        ("m,n,k\n", "no cases"),
        ("m,n,k\n8,8,8".encode("utf-16"), "Save it as CSV UTF-8"),
        ("m,n,k,suite\n8,8,8,café".encode("latin-1"), "is not UTF-8 text"),
        pytest.param("m,n,k\n8,8," + "8" * 200_000, "line 2: field larger", id="huge cell"),
    ],
)
def test_a_bad_table_gets_its_line_and_cause(rows_of, content, message):
    with pytest.raises(ValueError, match=message) as raised:
        rows_of(content)
    assert raised.type is ValueError  # For a subclass, a shim would exit 1 and not 2.
