from pathlib import Path

from kgen.spec.ops import OPS
from kgen.spec.variant import BIAS_SHAPES, DTYPES
from kgen.vendor import files

CATALOGUE = Path(__file__).parents[2] / "generated"
PATHS = sorted(set(CATALOGUE.glob("*.py")) - {CATALOGUE / "__init__.py"})
MODULES = [path for path in PATHS if not path.stem.endswith("_precompile")]


def test_the_catalogue_is_current_to_the_byte():
    expected = {}
    for path in MODULES:
        expected |= files.generate(files.read_spec(path))
    assert [path.name for path in PATHS] == sorted(expected)
    stale = [path.name for path in PATHS if path.read_text("utf-8") != expected[path.name]]
    assert not stale, "run `make generate`"


def test_the_catalogue_covers_each_op_dtype_and_bias_form():
    specs = [files.read_spec(path) for path in MODULES]
    assert {spec.op.name for spec in specs} == set(OPS)
    assert {spec.dtype for spec in specs} == {*DTYPES, "any"}
    assert {spec.bias for spec in specs if spec.op.scaled} == {*BIAS_SHAPES, "any"}
