"""The calls that adopt's patch writes compute what the lines did that they replace."""

import copy
import gc
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from swapping import assert_same, gradients, load_swap
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:swap")

SITES = "loss", "scaled_loss", "capped_loss", "linear_relu", "block", "mlp_gelu", "rope"
WIDTH, CLASSES = 16, 40


@pytest.fixture
def fused():
    return load_swap(SITES).__globals__["fused"]


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def compared(model, compute):
    """Runs it before the swap, when each call is the model's own code, and after."""

    def run():
        torch.manual_seed(2)
        model.zero_grad()
        x = random(2, 6, WIDTH).requires_grad_()
        result = compute(x)
        (result * random(*result.shape)).sum().backward()
        return {"result": result.detach(), "x": x.grad, **gradients(model)}

    load_swap(SITES)(nn.Identity()).undo()  # A function goes with the latest swap.
    expected = run()
    report = load_swap(SITES)(model, min_rows=0)
    assert_same(run(), expected)
    return report


def shaken(model):
    """A norm starts as ones and zeros, which would hide a lost weight."""
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.to(DEVICE)


TARGET = torch.tensor([[3, 0, 29, -100, 7, 7], [1, 2, 3, 4, 5, 6]], device=DEVICE)


def entropy(logits, target=TARGET, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), target.flatten(), **options)


def hidden_columns(logits):
    logits[..., 30:] = float("-inf")
    return entropy(logits)


def divided_in_place(logits):
    logits /= 2
    return entropy(logits.mul_(0.7))


def changed_through_a_view(logits):
    logits[:, 1:].mul_(3)
    return entropy(logits)


def copied_and_then_changed(logits):
    doubled = logits * 2
    logits.add_(random(CLASSES))
    return entropy(doubled) + entropy(logits)


def weighted_without_gradients(logits):
    with torch.no_grad():
        weights = entropy(logits, reduction="none")
    return weights * entropy(logits, reduction="none")


def in_checkpointed_chunks(logits):
    pairs = zip((logits[:1], logits[1:]), TARGET, strict=True)
    return sum(checkpoint(entropy, *pair, use_reentrant=False) for pair in pairs)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 0)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def hooked(logits):
    logits.register_hook(torch.neg)
    return entropy(logits)


LOSSES = {
    "flat": ("loss", entropy),
    "a criterion": ("loss", lambda x: nn.CrossEntropyLoss()(x.transpose(1, 2), TARGET)),
    "shifted": ("loss", lambda x: entropy(x[..., :-1, :].contiguous(), TARGET[:, 1:])),
    "masked rows": ("loss", lambda x: F.cross_entropy(x[TARGET > 2], TARGET[TARGET > 2])),
    "options": ("loss", lambda x: entropy(x, reduction="none", label_smoothing=0.1)),
    "hidden columns": ("loss", hidden_columns),
    "in place": ("scaled_loss", divided_in_place),
    "capped": ("capped_loss", lambda x: entropy(2 * torch.tanh(x[..., :30].float() / 2))),
    "a sigmoid": ("capped_loss", lambda x: entropy(3 * torch.sigmoid(x / 0.7) - 1)),
    "read afterwards": ("loss", lambda x: entropy(x) + x.logsumexp(-1).square().mean()),
    "read first": (None, lambda x: x.logsumexp(-1).square().mean() + entropy(x)),
    "probabilities": (None, lambda x: F.cross_entropy(x[0], random(6, CLASSES).softmax(1))),
    "a shift before the cap": (None, lambda x: entropy((x + 1).tanh())),
    "a view is changed": (None, changed_through_a_view),
    "changed after a copy": (None, copied_and_then_changed),
    "no_grad": (None, weighted_without_gradients),
    "checkpoints": (None, in_checkpointed_chunks),
    "a function": (None, lambda x: entropy(Doubled.apply(x))),
    "a hook": (None, hooked),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_head_gives_its_loss_whatever_is_done_with_its_logits(fused, name):
    kind, loss = LOSSES[name]
    head = nn.Linear(WIDTH, CLASSES).to(DEVICE)
    report = compared(head, lambda x: loss(fused.head(head)(x)))
    assert report.fused == ({kind: 1} if kind else {})
    assert report.stepped_aside.total() == (0 if kind else 1)


class Casting(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.type_as(x))


def test_a_head_may_be_any_product(fused):
    head = Casting(WIDTH, CLASSES, bias=False).to(DEVICE)

    def compute(x):
        logits = fused.head(F.linear)(x, head.weight), fused.head(torch.matmul)(x, head.weight.T)
        return sum(map(entropy, [*logits, fused.head(head)(x)]))

    assert compared(head, compute).fused == {"loss": 3}


def test_logits_that_are_read_after_the_step_are_those_of_their_call(fused):
    head, x = nn.Linear(WIDTH, CLASSES).to(DEVICE), random(2, 6, WIDTH)
    expected, report = head(x).detach(), load_swap(SITES)(head, min_rows=0)
    logits = fused.head(head)(x)
    entropy(logits).backward()
    head.weight.data.zero_()
    x.zero_()
    assert torch.equal(logits, expected) and report.fused == {"loss": 1}


def test_a_head_is_plain_in_evaluation_and_when_it_is_not_wanted(fused):
    head, x = nn.Linear(WIDTH, CLASSES).to(DEVICE), random(2, 6, WIDTH)
    for options in {"loss": False, "min_rows": 0}, {"where": lambda *_: False, "min_rows": 0}, {}:
        load_swap(SITES)(head, **options)
        assert type(fused.head(head)(x)) is torch.Tensor
    report = load_swap(SITES)(head, min_rows=0)
    assert type(torch.no_grad()(fused.head(head))(x)) is torch.Tensor
    assert type(fused.head(copy.deepcopy(head))(x)) is torch.Tensor
    report.undo()
    assert type(fused.head(head)(x)) is torch.Tensor


def attend(q, k, v):
    q, k, v = (x.unflatten(2, (-1, 4)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, WIDTH + 16), nn.Linear(WIDTH, WIDTH)
        self.drop = nn.Dropout(0.0)

    def forward(self, x, factor=1.0):
        both = self.qkv(x)
        x = attend(*both.split([WIDTH, 8, 8], dim=-1)) * factor
        x = self.out(x)
        return self.drop(x)


class Reshaped(Packed):
    """As in timm. It calls the layer twice, and changes each result in place."""

    def forward(self, x, factor=1.0):
        found = []
        for each in factor, 3.0:
            found.append(self.qkv(x).mul_(each).reshape(2, 6, 4, 8))
        q, _, k, v = sum(found).unbind(2)
        return self.out(attend(q.repeat(1, 1, 2), k, v))


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.v = nn.Linear(WIDTH, 8, bias=False), nn.Linear(WIDTH, 8)
        self.q, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, factor=1.0):
        k, v = self.k(x), self.v(x)
        return self.out(attend(self.q(x), k, v).view(x.shape) * factor)


class Gated(Apart):
    def forward(self, x, factor=1.0):
        mixed = attend(self.q(x), self.k(x), self.v(x))
        if factor != 1.0:
            mixed = mixed * x.sigmoid()
        return self.out(mixed)


class Scaled(Apart):
    def forward(self, x, factor=1.0):
        heads = (each.tanh() for each in (self.q(x), self.k(x), self.v(x)))
        return self.out(attend(*heads)) * factor


class Shadowing(Apart):
    def forward(self, x, factor=1.0):
        heads = [x * factor for x in (self.q(x), self.k(x), self.v(x))]
        return self.out(attend(*heads) + x)


class Stopped(Apart):
    def forward(self, x, factor=1.0):
        with torch.no_grad():
            k = self.k(x)
        return self.out(attend(self.q(x), k, self.v(x)))


class Skipping(Apart):
    def forward(self, x, factor=1.0):
        v = self.v(x)
        return self.out(attend(self.q(x), self.k(x) if factor == 0 else v, v))


class Keeping(Apart):
    def forward(self, x, factor=1.0):
        self.kept = self.k(x)
        return self.out(attend(self.q(x), self.kept, self.v(x)))


class OnePlus(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1) * (1 + self.gain)


def bare_norm(x):
    return F.rms_norm(x, (x.size(-1),))


@pytest.mark.parametrize(
    ("attention", "bypassed"),
    [
        (Packed, "qkv out"),
        (Reshaped, "qkv out"),
        (Apart, "q k v out"),
        (Gated, "out"),
        (Shadowing, "out"),
        (Scaled, "q k v"),
        (Stopped, "out"),
        (Skipping, "k out"),
        (Keeping, ""),
    ],
)
def test_an_attention_has_those_layers_fused_that_its_source_allows(
    fused, monkeypatch, attention, bypassed
):
    model = shaken(nn.ModuleList([nn.LayerNorm(WIDTH), attention()]))
    compared(model, lambda x: fused.residual(*model)(x, factor=2.0))
    called, call = [], nn.Module._call_impl
    spy = lambda module, *args, **kwargs: called.append(module) or call(module, *args, **kwargs)  # noqa: E731
    monkeypatch.setattr(nn.Module, "_call_impl", spy)
    fused.residual(*model)(random(2, 6, WIDTH))
    layers = {name: x for name, x in model[1].named_children() if isinstance(x, nn.Linear)}
    assert {name for name, x in layers.items() if x not in called} == set(bypassed.split())


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.table = nn.Linear(WIDTH, 4), nn.Parameter(torch.ones(4, WIDTH))

    def forward(self, x):
        with torch.autocast(DEVICE, enabled=False):
            shares = self.scores(x).softmax(-1)
        return shares @ self.table


def test_a_branch_may_turn_autocast_off_for_its_first_layer(fused):
    model, x = shaken(nn.ModuleList([nn.LayerNorm(WIDTH), Router()])), random(2, 6, WIDTH)
    load_swap(SITES)(model, min_rows=0)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(fused.residual(*model)(x), x + model[1](model[0](x)))


class Wrapper(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        layers = nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH), nn.Dropout(rate)
        self.net = nn.Sequential(*layers)

    def forward(self, x):
        return self.net(x)


NORMS = {
    "layer": lambda: nn.LayerNorm(WIDTH, eps=0.1),
    "no weight": lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(WIDTH),
    "one plus": OnePlus,
    "a function": lambda: bare_norm,
}


@pytest.mark.parametrize("name", NORMS)
def test_an_mlp_is_fused_with_its_norm_and_its_residual(fused, name):
    model = nn.Module()
    model.norm, model.mlp = NORMS[name](), Wrapper()
    report = compared(shaken(model), fused.residual(model.norm, model.mlp))
    assert report.fused == {"mlp_gelu": 1} and not report.stepped_aside


class CastingBlock(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.attention, self.mlp = Apart(), Wrapper()
        for owner in self.attention, self.mlp.net:
            for name, child in owner.named_children():
                if isinstance(child, nn.Linear):
                    owner.add_module(name, layer(child.in_features, child.out_features, False))


class Doubling(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight.type_as(x))


@pytest.mark.parametrize(("layer", "count"), [(Casting, 1), (Doubling, 0)])
def test_layers_that_only_cast_their_weights_are_fused(fused, layer, count):
    model = CastingBlock(layer).to(DEVICE, torch.float64)

    def compute(x):
        x = fused.residual(fused.rms_norm, model.attention.forward)(x)
        return fused.residual(fused.rms_norm, model.mlp)(x)

    report = compared(model, compute)
    assert (report.fused["attention"], report.fused["mlp_gelu"]) == (count, count)


CHANGES = {
    "eps": lambda norm, branch: setattr(norm, "eps", 3.0),
    "a norm's hook": lambda norm, branch: norm.register_forward_hook(lambda *x: -x[2]),
    "a branch's hook": lambda norm, branch: branch.register_forward_hook(lambda *x: -x[2]),
    "a layer's hook": lambda norm, branch: last(branch, nn.Linear).register_forward_hook(
        lambda *x: -x[2]
    ),
    "dropout": lambda norm, branch: setattr(last(branch, nn.Dropout), "p", 0.5),
    "no bias": lambda norm, branch: setattr(last(branch, nn.Linear), "bias", None),
    "a new weight": lambda norm, branch: setattr(norm, "weight", nn.Parameter(2 * norm.weight)),
    "a new layer": lambda norm, branch: replace_last_layer(branch),
}


@pytest.mark.parametrize("norm, is_fused", [(nn.LayerNorm, False), (nn.RMSNorm, True)])
def test_by_default_half_a_block_with_a_layer_norm_needs_many_rows(fused, norm, is_fused):
    model = shaken(nn.ModuleList([norm(WIDTH), Packed()]))
    report = load_swap(SITES)(model)
    fused.residual(*model)(random(2, 6, WIDTH))
    assert bool(report.fused) == is_fused
    assert ("too few rows" in str(report)) != is_fused


def last(module, cls):
    return [x for x in module.modules() if isinstance(x, cls)][-1]


def replace_last_layer(branch):
    owner, name = (branch.net, "2") if isinstance(branch, Wrapper) else (branch, "out")
    new = copy.deepcopy(owner.get_submodule(name))
    new.weight.data *= -1
    owner.add_module(name, new)


@pytest.mark.parametrize("branch", [Wrapper, Packed])
def test_a_branch_may_follow_several_norms(fused, branch):
    model = shaken(nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), branch()]))

    def compute(x):
        for norm in model[0], model[1], model[0]:
            x = fused.residual(norm, model[2])(x)
        return x

    assert compared(model, compute).fused.total() == 3


def with_a_way_back():
    branch = Packed()
    branch.qkv.owner = [branch]
    return branch


@pytest.mark.parametrize("branch", [Wrapper, Packed, with_a_way_back])
def test_half_a_block_is_freed_with_its_model(fused, branch):
    model = shaken(branch())
    report = compared(model, fused.residual(fused.rms_norm, model))
    weights = [*map(weakref.ref, model.parameters())]
    del model
    gc.collect()
    assert report.fused and not any(weight() is not None for weight in weights)


@pytest.mark.parametrize("branch", [Wrapper, Packed])
@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_of_half_a_block_has_its_effect(fused, name, branch):
    model, x = shaken(nn.ModuleList([nn.LayerNorm(WIDTH), branch()])), random(2, 6, WIDTH)
    unchanged = copy.deepcopy(model)
    load_swap(SITES)(model, min_rows=0)
    fused.residual(*model)(x)
    results = []
    for each in model, unchanged:
        CHANGES[name](*each)
        torch.manual_seed(0)
        results.append({"result": fused.residual(*each)(x)})
    assert_same(*results)


@pytest.mark.parametrize("branch", [Wrapper, Packed])
def test_a_dropout_comes_before_the_residual_also_in_a_checkpoint(fused, branch):
    model = shaken(nn.ModuleList([nn.LayerNorm(WIDTH), branch(), nn.Dropout(0.5)]))
    report = compared(model, lambda x: checkpoint(fused.residual(*model), x, use_reentrant=False))
    assert report.fused.total() == 2


def test_a_forward_whose_file_has_changed_is_not_read(fused, tmp_path, monkeypatch):
    source = "from test_swap_edits import *\nclass Own(Apart):\n    def forward(self, x):\n"
    source += "        return self.out(attend(self.q(x), self.k(x), self.v(x)) * x)\n"
    (tmp_path / "changing.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    model = shaken(nn.ModuleList([nn.LayerNorm(WIDTH), __import__("changing").Own()]))
    del sys.modules["changing"]
    (tmp_path / "changing.py").write_text(source.replace(" * x", ""))
    assert not compared(model, fused.residual(*model)).fused


ANGLES = random(6, 4)


def halves(x):
    """It takes (B, S, heads, size), and turns the other way than Llama."""
    cos, sin, (a, b) = ANGLES.cos()[:, None], ANGLES.sin()[:, None], x.chunk(2, 3)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], 3)


def neighbours(q, k):
    """It takes (B, heads, S, size)."""
    turns = torch.polar(torch.ones_like(ANGLES), ANGLES)
    pairs = (torch.view_as_complex(x.unflatten(3, (-1, 2)).contiguous()) for x in (q, k))
    return tuple(torch.view_as_real(x * turns).flatten(3) for x in pairs)


def a_part(x):
    cos, sin, (a, b) = ANGLES[:, None, :2].cos(), ANGLES[:, None, :2].sin(), x[..., :4].chunk(2, 3)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., 4:]], 3)


ROTATIONS = {
    "halves": (1, lambda rope, x: rope(halves)(x)),
    "a part": (1, lambda rope, x: rope(a_part)(x)),
    "two": (1, lambda rope, x: sum(rope(neighbours)(*[x.transpose(1, 2)] * 2)).view(4, 6, 8)),
    "nested": (1, lambda rope, x: rope(lambda y: rope(halves)(y))(x)),
    "with a norm": (0, lambda rope, x: rope(lambda y: bare_norm(halves(y)))(x)),
    "only q": (0, lambda rope, x: sum(rope(lambda q, k: (halves(q), k))(x, x))),
    "trained": (0, lambda rope, x: rope(lambda y, z: halves(y) * z)(x, x.sum())),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rope_is_fused_however_it_is_spelled(fused, name):
    count, compute = ROTATIONS[name]
    report = compared(nn.Identity(), lambda x: compute(fused.rope, x.view(2, 6, 2, 8)))
    assert report.fused["rope"] == count


def test_a_product_is_fused_with_its_activation(fused):
    layer = nn.Linear(WIDTH, 24).to(DEVICE)

    def compute(x):
        rows, bias = x.flatten(0, 1), layer.bias
        return (
            fused.activated(layer, nn.ReLU())(rows)
            + fused.activated(torch.addmm, torch.relu)(bias, rows, layer.weight.T)
            + fused.activated(F.linear, F.relu)(rows, layer.weight, bias=bias)
            + fused.activated(torch.addmm, F.relu)(bias, rows, layer.weight.T, alpha=2)
            + fused.activated(layer, F.relu6)(rows * 9)
            + fused.activated(layer, None)(rows)
        )

    report = compared(layer, compute)
    assert report.fused == {"linear_relu": 3} and report.stepped_aside.total() == 2


@pytest.mark.slow
def test_under_compile_the_calls_add_no_graph_break(fused):
    model = shaken(nn.ModuleList([nn.LayerNorm(WIDTH), Apart(), nn.Linear(WIDTH, CLASSES)]))
    rope = fused.rope(halves)

    def compute(x):
        x = rope(fused.residual(model[0], model[1])(x).view(2, 6, 2, 8)).flatten(2)
        return entropy(fused.head(model[2])(x))

    torch.compiler.reset()
    compared(model, torch.compile(compute, fullgraph=True, backend="aot_eager"))


@pytest.mark.slow
def test_a_compiled_loss_takes_the_logits(fused):
    head, loss = nn.Linear(WIDTH, CLASSES).to(DEVICE), torch.compile(entropy, backend="aot_eager")
    compared(head, lambda x: loss(fused.head(head)(x)))


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, target):
        return F.cross_entropy(self.head(self.embed(tokens)), target)


def test_swap_names_the_loss_that_it_cannot_reach():
    line = OwnLoss.forward.__code__.co_firstlineno + 1
    report = load_swap(SITES)(OwnLoss())
    assert f"no fused loss: it is computed at {__file__}:{line}. `kgen adopt" in str(report)
    logits = nn.Sequential(nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES + 8))
    assert "its logits leave the forward" in str(load_swap(SITES)(logits))
    assert not load_swap(SITES)(OwnLoss(), loss=False).skipped
