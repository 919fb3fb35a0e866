"""torch.compile, torch.export, fx and opcheck."""

import pytest
import torch
from catalogue import BADDBMM, CAPPED, FULL, LINEAR, LINEAR_GELU, MM, MUL_RELU, ROW, SWIGLU
from paths import launches
from subject import K, M, N, Subject, gradients
from support import DEVICE, ON_GPU, randn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def counter():
    from torch._dynamo.testing import CompileCounterWithBackend  # Slow to import.

    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("command", [MM, ROW, BADDBMM, LINEAR_GELU, MUL_RELU, SWIGLU, CAPPED])
def test_full_graph_trains(command):
    subject = Subject(command)
    scales = {"alpha": -1.5, "beta": 0.75} if subject.op.scaled else {}
    inputs = subject.inputs(requires_grad=True)
    subject.check_training(compiled(subject.function), **inputs, **scales)


@pytest.mark.parametrize("command", [FULL, LINEAR_GELU, SWIGLU])
def test_full_graph_without_gradients(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True)
    with torch.no_grad():
        result = compiled(subject.function)(**inputs)
    subject.check_result(result, **inputs)


@pytest.mark.filterwarnings("ignore:.*--bias")
def test_full_graph_with_out_and_another_bias_form():
    subject = Subject(ROW)
    inputs, out = subject.inputs(bias="column"), randn(M, N)
    compiled(subject.function)(**inputs, out=out)
    subject.check_result(out, **inputs)


@pytest.mark.parametrize("command", [ROW, LINEAR_GELU])
def test_dynamic_rows_share_one_graph_and_get_eagers_tiles(command):
    subject, graphs = Subject(command), counter()
    function = compiled(subject.function, backend=graphs, dynamic=True)
    for m in (M, 2, 7, 130, 9001 if ON_GPU else 300):
        inputs = subject.inputs(m)
        with launches(subject.module) as of_compiled:
            subject.check_result(function(**inputs), **inputs)
        with launches(subject.module) as of_eager:
            subject(**inputs)
        assert of_compiled == of_eager
    assert graphs.frame_count == 1


def test_dynamic_leading_dimensions_train_in_one_graph():
    subject, graphs = Subject(LINEAR_GELU), counter()
    function = compiled(subject.function, backend=graphs, dynamic=True)
    for leading in (5, 7), (2, 3), (3, 11):
        input = randn(*leading, K, requires_grad=True)
        subject.check_training(function, **subject.inputs(requires_grad=True) | {"input": input})
    assert graphs.frame_count == 1


@pytest.mark.gpu
def test_inductor_with_cuda_graphs():
    from torch._dynamo.utils import counters

    subject, skips = Subject(LINEAR_GELU), counters["inductor"]["cudagraph_skips"]
    options = {"triton.cudagraphs": True, "compile_threads": 1}
    function = compiled(subject.function, backend="inductor", options=options)
    for _ in range(4):  # It warms up, records, and then replays.
        torch.compiler.cudagraph_mark_step_begin()
        subject.check_training(function, **subject.inputs(requires_grad=True))
    assert counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_rows(strict):
    subject = Subject(LINEAR_GELU)
    layer = subject.module.LinearGeluTanh(K, N, device=DEVICE, dtype=torch.bfloat16)
    rows = ({0: torch.export.Dim("rows", min=2)},)
    program = torch.export.export(layer, (randn(M, K),), dynamic_shapes=rows, strict=strict)
    exported, input = program.module(), randn(M + 3, K, requires_grad=True)
    inputs = dict(exported.named_parameters(), input=input)
    subject.check_training(lambda input, **_: exported(input), **inputs)


@pytest.mark.parametrize("command", [LINEAR_GELU, CAPPED, SWIGLU])
def test_program_exported_without_gradients_says_why_it_cannot_train(command):
    subject = Subject(command)

    class Model(torch.nn.Module):
        def forward(self, inputs):
            return subject(**inputs)

    exported = torch.export.export(Model(), (subject.inputs(),)).module()
    inputs = subject.inputs(requires_grad=True)
    result = exported(inputs)
    subject.check_result(result, **inputs)
    with pytest.raises(RuntimeError, match="traced without gradients"):
        result.sum().backward()


@pytest.mark.parametrize("command", [MM, ROW, LINEAR, MUL_RELU, SWIGLU, CAPPED])
def test_symbolic_trace(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=True) | ({"alpha": 2} if subject.op.scaled else {})
    names = list(inputs)
    traced = torch.fx.symbolic_trace(lambda given: subject.function(**{n: given[n] for n in names}))
    subject.check_training(lambda **given: traced(given), **inputs)


class OwnOps(TorchDispatchMode):
    """Keeps the first call of each op that is not torch's."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace not in ("aten", "prim", "profiler"):
            self.calls.setdefault(op, (args, kwargs))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("command", [ROW, FULL, LINEAR_GELU, MUL_RELU, CAPPED])
def test_opcheck(command):
    subject = Subject(command)
    inputs = subject.inputs(requires_grad=command != FULL)
    with OwnOps() as forward:
        result = subject(**inputs)
    with OwnOps() as backward:
        if result.requires_grad:
            gradients(result, randn(M, N), inputs)
    assert forward.calls
    calls = tree_map_only(torch.Tensor, torch.Tensor.detach, backward.calls) | forward.calls
    for op, (args, kwargs) in calls.items():
        assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}
