import shlex
from pathlib import Path

import pytest

from kgen.spec.ops import OPS
from kgen.spec.variant import BIAS_SHAPES, DTYPES
from kgen.vendor import files
from kgen.vendor.comparison import read_stamped
from kgen.vendor.kinds import MODULE, SWAP, SWAP_ENGINE

CATALOGUE = Path(__file__).parents[2] / "generated"
PATHS = sorted(path for path in CATALOGUE.rglob("*.py") if path.name != "__init__.py")
MODULES = [path for path in PATHS if read_stamped(path).recipe.kind is MODULE]


@pytest.mark.slow
def test_the_catalogue_is_current_to_the_byte():
    expected = {}
    for path in MODULES:
        texts = files.generate(files.read_spec(path))
        expected |= {path.with_name(name): text for name, text in texts.items()}
    for path in PATHS:
        if (recipe := read_stamped(path).recipe).kind in (SWAP, SWAP_ENGINE):
            expected[path] = files.text_of(recipe)
    assert sorted(expected) == PATHS
    stale = [path.name for path in PATHS if path.read_text("utf-8") != expected[path]]
    assert not stale, "run `make generate`"


def test_the_catalogue_passes_the_check(kgen):
    """Which compares unformatted source, so Black must have changed nothing but the layout."""
    assert f"{len(PATHS)} files checked" in kgen(f"check {shlex.quote(str(CATALOGUE))}")


def test_the_catalogue_covers_each_op_dtype_and_bias_form():
    specs = [files.read_spec(path) for path in MODULES]
    assert {spec.op.name for spec in specs} == set(OPS)
    assert {spec.dtype for spec in specs} == {*DTYPES, "any"}
    assert {spec.bias for spec in specs if spec.op.scaled} == {*BIAS_SHAPES, "any"}
