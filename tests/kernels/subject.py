"""A generated function beside the torch code that it replaces, and the checks between them."""

import torch
import torch.nn.functional as F
from random_expressions import evaluate
from support import DTYPES, assert_within_bound, load, randn

from kgen.spec.flags import parse_command

# Most tests share these sizes, since on a GPU each new class of size is another compile.
M, N, K = 40, 48, 80
BATCH = 2


class Subject:
    """Arguments are passed by name, so that one dict serves torch and the module."""

    def __init__(self, command):
        self.spec = spec = parse_command(command)
        self.op = spec.op
        self.module = load(command)
        self.function = getattr(self.module, spec.function)
        self.dtype = DTYPES[spec.dtypes[0]]
        self.forms = dict(item.split(":") for item in spec.inputs)
        applied = "(gate) * x" if spec.op.gated else "(x)"
        activation = spec.activation and f"{spec.activation}{applied}"
        self.expression = activation or self.op.expression or spec.expression or "x"

    def __call__(self, *arguments, **named):
        return self.function(*arguments, **named)

    def inputs(self, m=M, n=N, k=K, *, batch=BATCH, dtype=None, bias=None, requires_grad=False):
        """Random arguments. `bias` is a form or a shape, and defaults to the module's form."""
        op, lead = self.op, (batch,) if self.op.batched else ()
        forms = {"row": (m, 1), "column": (n,), "full": (*lead, m, n), "any": (n,)}
        first, *others = op.operands
        shapes = {first: (*lead, m, k if op.product else n)}
        shapes |= dict.fromkeys(others, (n, k) if op.weighted else (*lead, k, n))
        if op.bias:
            bias = self.spec.bias if bias is None else bias
            shapes[op.bias] = forms.get(bias, bias)
        if op.name == "mul_relu":
            shapes["y"] = (m,)
        shapes |= {name: forms[form] for name, form in self.forms.items() if form != "scalar"}
        inputs = {name: randn(*shape, dtype=dtype or self.dtype) for name, shape in shapes.items()}
        for name in others:
            inputs[name] /= max(k, 1) ** 0.5  # Keeps the product where activations bend.
        for tensor in inputs.values():
            tensor.requires_grad_(requires_grad)
        return inputs | {name: 1.5 for name, form in self.forms.items() if form == "scalar"}

    def by_torch(self, **inputs):
        if inputs.get("out_dtype") == torch.float32:  # torch has no CPU kernel for this.
            inputs = _map_tensors(torch.Tensor.float, inputs)
        return self._finish(self._terms(inputs), inputs)

    def check(self, **inputs):
        """Calls the module, checks its result and returns it."""
        result = self(**inputs)
        self.check_result(result, **inputs)
        return result

    def check_result(self, result, **inputs):
        inputs = _map_tensors(torch.Tensor.detach, inputs)
        exact, sizes, slopes = self._in_float64(*_widened(inputs))
        magnitude = sum(size * slope for size, slope in zip(sizes, slopes, strict=True))
        assert_within_bound(result, self.by_torch(**inputs), exact, magnitude.fmax(exact.abs()))

    def check_training(self, function=None, /, **inputs):
        """Checks the result and the gradients, of the module or of a function that wraps it."""
        result = (function or self.function)(**inputs)
        self.check_result(result, **inputs)
        upstream = randn(*result.shape).to(result.dtype)
        self.check_gradients(gradients(result, upstream, inputs), upstream, **inputs)

    def check_gradients(self, actual, upstream, /, **inputs):
        """`actual` holds, by name, the gradient of each input that needs one."""
        torchs = gradients(self.by_torch(**inputs), upstream, inputs)
        wide, absolute = _widened(inputs)
        result, sizes, slopes = self._in_float64(wide, absolute)
        exact = gradients(result, upstream.double(), wide)
        weighted = sum(size * slope for size, slope in zip(sizes, slopes, strict=True))
        magnitudes = gradients(weighted, upstream.double().abs(), absolute)
        assert actual.keys() == torchs.keys()
        for name in actual:
            try:
                assert_within_bound(actual[name], torchs[name], exact[name], magnitudes[name])
            except AssertionError as error:
                raise AssertionError(f"the gradient of {name}: {error}") from None

    def _terms(self, inputs):
        """The tensors that the expression reads. Each is a sum of products of the inputs."""
        op = self.op
        first, *others = (inputs[name] for name in op.operands)
        if op.gated:
            return {"gate": F.linear(first, others[0]), "x": F.linear(first, others[1])}
        if op.name == "mul_relu":
            return {"x": first, "y": inputs["y"][:, None].expand_as(first)}
        if op.weighted:
            x = F.linear(first, *others, inputs.get(op.bias))
        elif op.scaled:
            scales = {name: inputs.get(name, 1) for name in ("alpha", "beta")}
            x = getattr(torch, op.name)(inputs[op.bias], first, *others, **scales)
        else:
            x = getattr(torch, op.name)(first, *others) if op.product else first
        tensors = (name for name, form in self.forms.items() if form != "scalar")
        return {"x": x} | {name: inputs[name].expand_as(x) for name in tensors}

    def _finish(self, terms, inputs):
        scalars = {name: inputs[name] for name, form in self.forms.items() if form == "scalar"}
        return evaluate(self.expression, **terms, **scalars)

    def _in_float64(self, wide, absolute):
        """The result, each term's |A| @ |B|, and how far the expression magnifies its error."""
        terms = self._terms(wide)
        with torch.enable_grad():
            leaves = {name: term.detach().requires_grad_() for name, term in terms.items()}
            total = self._finish(leaves, wide).sum()
            slopes = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        slopes = [slope.abs().nan_to_num().clamp(min=1) for slope in slopes]
        return self._finish(terms, wide), self._terms(absolute).values(), slopes


def gradients(result, upstream, inputs, **options):
    """By name, for the inputs that need one."""
    needing = {name: t for name, t in inputs.items() if torch.is_tensor(t) and t.requires_grad}
    found = torch.autograd.grad(
        result, list(needing.values()), upstream, materialize_grads=True, **options
    )
    return dict(zip(needing, found, strict=True))


def _map_tensors(change, inputs):
    return {name: change(v) if torch.is_tensor(v) else v for name, v in inputs.items()}


def _widened(inputs):
    """The inputs in float64, and their absolute values, as new leaves."""
    wide = _map_tensors(lambda t: t.detach().double().requires_grad_(t.requires_grad), inputs)
    absolute = _map_tensors(lambda t: t.detach().abs().requires_grad_(t.requires_grad), wide)
    return wide, absolute | {name: abs(inputs.get(name, 1)) for name in ("alpha", "beta")}
