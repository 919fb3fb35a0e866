"""A tensor subclass that owns its product gets to run it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from catalogue import BADDBMM, BMM, CAPPED, LINEAR, LINEAR_GELU, MM, ROW, SWIGLU
from paths import launches
from subject import K, M, N, Subject
from support import DEVICE, randn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
PLACE = {"device": DEVICE, "dtype": torch.bfloat16}


class ByFunction(torch.Tensor):
    """Holds half of each value, as a quantised weight holds it without its scale."""

    PRODUCTS = F.linear, torch.mm, torch.addmm, torch.bmm, torch.baddbmm

    @staticmethod
    def of(tensor):
        return (tensor / 2).as_subclass(ByFunction)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function not in cls.PRODUCTS:
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = tree_map_only(cls, lambda t: 2 * t.as_subclass(torch.Tensor), (args, kwargs))
        return function(*args, **kwargs or {})


class ByDispatch(torch.Tensor):
    """Has no memory of its own, and knows only views and torch's products."""

    PRODUCTS = aten.linear, aten.mm, aten.addmm, aten.bmm, aten.baddbmm

    @staticmethod
    def of(tensor):
        layout = {"strides": tensor.stride(), "dtype": tensor.dtype, "device": tensor.device}
        wrapper = torch.Tensor._make_wrapper_subclass(ByDispatch, tensor.shape, **layout)
        wrapper.inner = tensor
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if not op.is_view and op.overloadpacket not in cls.PRODUCTS:
            raise NotImplementedError(f"ByDispatch has no {op}")
        result = op(*tree_map_only(cls, lambda t: t.inner, args), **kwargs or {})
        return cls.of(result) if op.is_view else result


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("subclass", [ByFunction, ByDispatch])
@pytest.mark.parametrize("command", [MM, ROW, BMM, BADDBMM, LINEAR, LINEAR_GELU, CAPPED, SWIGLU])
def test_weight_runs_its_own_product(command, subclass):
    subject = Subject(command)
    inputs, weights = subject.inputs(requires_grad=True), subject.op.operands[1:]
    inputs |= {name: inputs[name].detach() for name in weights}
    if subject.op.scaled:
        inputs |= {"alpha": -1.5, "beta": 0.75}
    owning = {name: subclass.of(inputs[name]) for name in weights}
    with launches(subject.module, run=False) as launched:
        subject.check_training(lambda **given: subject(**given | owning), **inputs)
    assert not launched


@pytest.mark.parametrize("subclass", [ByFunction, ByDispatch])
@pytest.mark.parametrize(
    "command, name",
    [(MM, "input"), (LINEAR_GELU, "input"), (SWIGLU, "gate_weight"), (SWIGLU, "up_weight")],
)
def test_any_one_operand_may_own_the_product(command, name, subclass):
    subject = Subject(command)
    inputs = subject.inputs()
    subject.check_result(subject(**inputs | {name: subclass.of(inputs[name])}), **inputs)


@pytest.mark.parametrize("subclass", [ByFunction, ByDispatch])
def test_out_is_filled_by_the_subclass(subclass):
    subject = Subject(ROW)
    inputs, out = subject.inputs(), randn(M, N)
    subject(**inputs | {"mat2": subclass.of(inputs["mat2"])}, out=out)
    subject.check_result(out, **inputs)


@pytest.mark.parametrize("command", [MM, LINEAR_GELU, SWIGLU])
def test_subclass_with_no_product_of_its_own_runs_the_kernels(command):
    subject = Subject(command)
    inputs = subject.inputs()
    with launches(subject.module) as launched:
        result = subject(**inputs | {"input": inputs["input"].as_subclass(Tagged)})
    assert launched
    assert type(result) is Tagged
    subject.check_result(result.as_subclass(torch.Tensor), **inputs)


@pytest.fixture(params=["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def quantized(request):
    """kgen's layer and torch's, with the same parameters, after torchao's quantize_."""
    quantization = pytest.importorskip("torchao.quantization")
    torchs = torch.nn.Linear(K, N, **PLACE)
    layer = Subject(LINEAR).module.Linear.from_linear(copy.deepcopy(torchs))
    config = getattr(quantization, request.param)()
    quantization.quantize_(torch.nn.ModuleList([layer, torchs]), config)
    assert type(layer.weight) is type(torchs.weight) is not torch.nn.Parameter
    return layer, torchs


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("leading", [(M,), (5, 8)], ids=str)
def test_layer_after_torchaos_quantize(quantized, leading, autocast):
    layer, torchs = quantized
    input = randn(*leading, K)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        assert torch.equal(layer(input), torchs(input))


@pytest.mark.slow
def test_fused_functions_with_torchaos_weight(quantized):
    torchs, input = quantized[1], randn(5, 8, K)
    fused = Subject(LINEAR_GELU).module.LinearGeluTanh.from_linear(torchs)
    product = torchs(input)
    torch.testing.assert_close(fused(input), F.gelu(product, approximate="tanh"))
    product = F.linear(input, torchs.weight)
    gated = Subject(SWIGLU)(input, torchs.weight, torchs.weight)
    torch.testing.assert_close(gated, F.silu(product) * product)
