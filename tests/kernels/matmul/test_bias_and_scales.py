"""Every bias that torch broadcasts, in any module, and alpha and beta."""

import warnings

import pytest
import torch
from catalogue import BADDBMM, COLUMN, FP32, FULL, LINEAR, ROW
from layouts import relaid, repeated
from paths import launches
from subject import BATCH, M, N, Subject
from support import import_file

pytestmark = pytest.mark.filterwarnings("ignore:.*--bias")

SHAPES = [(), (1,), (1, 1), (N,), (1, N), (M, 1), (M, N)]
BATCHED_SHAPES = [(), (N,), (M, 1), (M, N), (1, M, N), (BATCH, 1, 1), (BATCH, 1, N), (BATCH, M, 1)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("command", [ROW, FP32])
def test_bias_shapes_and_their_gradients(command, shape):
    subject = Subject(command)
    subject.check_training(**subject.inputs(bias=shape, requires_grad=True), beta=-0.5, alpha=2)


@pytest.mark.parametrize("shape", BATCHED_SHAPES, ids=str)
def test_batched_bias_shapes_and_their_gradients(shape):
    subject = Subject(BADDBMM)
    subject.check_training(**subject.inputs(bias=shape, requires_grad=True), beta=-0.5, alpha=2)


@pytest.mark.parametrize("command", [ROW, FP32])
def test_square_result_does_not_confuse_rows_with_columns(command):
    subject = Subject(command)
    for shape in (N,), (1, N), (N, 1), (N, N):
        subject.check(**subject.inputs(m=N, bias=shape))


@pytest.mark.parametrize(
    "command, form, layout",
    [
        (ROW, "row", {"pad": 2}),
        (COLUMN, "column", {"step": 3, "offset": 1}),
        (LINEAR, "column", {"step": 2}),
        (FULL, "full", {"transposed": True}),
        (FULL, "full", {"step": 2}),
        (BADDBMM, "full", {"transposed": True, "pad": 1}),
    ],
    ids=str,
)
def test_strided_bias(command, form, layout):
    subject = Subject(command)
    inputs, name = subject.inputs(bias=form), subject.op.bias
    subject.check(**inputs | {name: relaid(inputs[name], **layout)})


@pytest.mark.parametrize("command, dim", [(COLUMN, 0), (ROW, 1), (FP32, 0), (FP32, 1)])
def test_expanded_vector_takes_the_vectors_kernel(command, dim):
    subject = Subject(command)
    inputs = subject.inputs(bias=(M, 1) if dim else (1, N))
    with launches(subject.module) as of_vector:
        subject.check(**inputs)
    with launches(subject.module) as of_expanded:
        subject.check(**inputs | {"input": inputs["input"].expand(M, N)})
    assert of_expanded == of_vector


def test_expanded_bias_gets_a_gradient_of_its_own_shape():
    subject = Subject(ROW)
    inputs = subject.inputs(bias="full", requires_grad=True)
    subject.check_training(**inputs | {"input": repeated(inputs["input"], 1)})


@pytest.mark.parametrize("command", [ROW, FULL, FP32])
def test_beta_zero_does_not_read_the_bias(command):
    subject = Subject(command)
    inputs = subject.inputs()
    inputs["input"].fill_(torch.nan)
    assert subject.check(**inputs, beta=0).isfinite().all()


def test_beta_zero_gives_the_bias_a_zero_gradient():
    subject = Subject(ROW)
    subject.check_training(**subject.inputs(requires_grad=True), beta=0)


@pytest.mark.parametrize("command", [ROW, FP32])
def test_new_scales_need_no_new_kernel(command):
    subject = Subject(command)
    inputs = subject.inputs()
    scales = [(1, 1), (2, 16), (-3, -1), (1e-8, 1e-8), (1e8, 1), (0.3, 1.7), (2**40, 1), (0, 2)]
    with launches(subject.module) as launched:
        subject.check(**inputs)
        first = set(launched)
        for alpha, beta in scales:
            subject.check(**inputs, alpha=alpha, beta=beta)
    assert set(launched) == first


def test_bias_is_added_before_the_one_rounding():
    subject = Subject(ROW)
    inputs = {name: torch.zeros_like(tensor) for name, tensor in subject.inputs().items()}
    inputs["mat1"][:, :2] = 1
    inputs["mat2"][0], inputs["mat2"][1] = 256, 1  # 257 is not a bfloat16.
    inputs["input"] -= 256
    assert (subject(**inputs) == 1).all()


@pytest.mark.parametrize(
    "command, own, other",
    [(ROW, "row", "column"), (COLUMN, "column", "full"), (FULL, "full", "row")],
)
def test_other_bias_form_warns_its_caller_once(command, own, other):
    subject = Subject(command)
    fresh = import_file(subject.module.__file__, f"unwarned_{own}")
    with warnings.catch_warnings(record=True) as caught, launches(fresh, run=False):
        warnings.simplefilter("always")
        fresh.addmm(**subject.inputs(bias=own))
        assert not caught
        for m in (M, M, M + 2):
            fresh.addmm(**subject.inputs(m, bias=other))
    assert len(caught) == 1
    assert "--bias any" in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error:.*--bias")
def test_module_for_any_bias_never_warns():
    subject = Subject(FP32)
    fresh = import_file(subject.module.__file__, "unwarned_any")
    for form in ("row", "column", "full"):
        inputs = subject.inputs(bias=form)
        subject.check_result(fresh.addmm(**inputs), **inputs)
