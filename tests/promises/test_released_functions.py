"""The released functions and layers of an updated module take the arguments that they took."""

import inspect

import torch
import torch.nn.functional as F
from as_a_user import DEVICE, load
from public_interface import callables_of, parameters_in
from release_records import Stored, for_each_adopted, for_each_release, for_each_stored


def described(parameters):
    return [(each.name, each.kind.description, each.default) for each in parameters]


def by_position(parameters):
    return described(each for each in parameters if each.kind != each.KEYWORD_ONLY)


def whole_numbers(*shape):
    """Their products are exact, so any order of summation gives the same bits."""
    return torch.randint(-2, 3, shape, device=DEVICE).bfloat16()


def named(parameters):
    """No call can name a `**flags`."""
    return [x for x in parameters if x.kind is not x.VAR_KEYWORD]


def assert_only_optional_arguments_were_gained(interface, path):
    callables = callables_of(path)
    for name, signature in interface.items():
        assert name in callables
        old = named(parameters_in(signature))
        new = named(inspect.signature(callables[name]).parameters.values())
        kept = {each.name for each in old}
        assert by_position(new)[: len(by_position(old))] == by_position(old), name
        assert sorted(described(x for x in new if x.name in kept)) == sorted(described(old)), name
        assert all(x.default is not x.empty for x in new if x.name not in kept), name


@for_each_stored()
def test_signatures_have_gained_only_optional_arguments(stored, updated):
    assert_only_optional_arguments_were_gained(stored.interface, updated(stored))


@for_each_adopted()
def test_swap_has_gained_only_optional_arguments(adopted, updated):
    assert_only_optional_arguments_were_gained(adopted.interface, updated(adopted))


@for_each_release(storing="addmm")
def test_addmms_arguments_mean_what_they_meant(release, updated):
    module = load(updated(Stored(release, "addmm")))
    bias, a, b, grad = (whole_numbers(*shape) for shape in ((5,), (3, 4), (4, 5), (3, 5)))
    arguments = {"input": bias, "mat1": a, "mat2": b, "beta": 2, "alpha": -3}

    out = torch.empty(3, 5, device=DEVICE)
    assert module.addmm(**arguments, out_dtype=torch.float32, out=out) is out
    assert torch.equal(out, torch.addmm(**arguments).float())

    d_bias, d_a, d_b = module.addmm_backward(grad=grad, **arguments, needs=(True, False, True))
    assert torch.equal(d_bias, 2 * grad.sum(0)) and torch.equal(d_b, -3 * a.T @ grad)
    assert d_a is None


@for_each_release(storing="linear_bf16")
def test_layers_take_the_state_and_the_parameters_of_nn_linear(release, updated):
    plain = load(updated(Stored(release, "linear_bf16"))).Linear
    fused = load(updated(Stored(release, "capped"))).Capped
    assert issubclass(plain, torch.nn.Linear) and not issubclass(fused, torch.nn.Linear)

    source = torch.nn.Linear(4, 5, device=DEVICE, dtype=torch.bfloat16)
    source.load_state_dict({"weight": whole_numbers(5, 4), "bias": whole_numbers(5)})
    x, skip = whole_numbers(3, 4), whole_numbers(3, 5)
    y = F.linear(x, source.weight, source.bias)
    capped = (8 * torch.tanh(y.float() / 8) + skip).bfloat16()
    for cls, inputs, expected in ((plain, {}, y), (fused, {"cap": 8.0, "skip": skip}, capped)):
        loaded, sharing = cls(4, 5, True, DEVICE, torch.bfloat16), cls.from_linear(source)
        loaded.load_state_dict(source.state_dict())
        assert (loaded.in_features, loaded.out_features) == (4, 5)
        assert sharing.weight is source.weight and sharing.bias is source.bias
        torch.testing.assert_close(loaded(x, **inputs), expected, atol=0.02, rtol=0.02)
