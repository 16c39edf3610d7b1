"""Which sizes a program takes: branches on a size, and slices of a length that varies."""

import copy
import itertools
import re

import numpy
import pytest
import sympy
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._sympy.functions import FloorDiv, PythonMod, RoundToInt, ToFloat
from torch.utils.checkpoint import checkpoint

import fsdpc
from fsdpc._capture import conditions


class Twins(nn.Module):
    """Two of everything, with the same shapes."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("p", torch.zeros(4))
        self.register_buffer("q", torch.ones(4))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, extra):
        ctx.factor, ctx.has_extra = factor, extra is not None
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None, torch.ones(()) if ctx.has_extra else None


class BranchInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        doubled = gradient * 2
        return doubled if gradient.shape[0] == 1 else gradient


def hooked(y, hook):
    y.register_hook(hook)
    return y


def assign_buffer(model, x, one):
    model.p = (x.detach().sum(0), x.detach().mean(0))[one]
    return model.a(x)


def without_gradient(model, x, one):
    with torch.set_grad_enabled(not one):
        y = model.a(x)
    return model.b(y)


def write_a_copy(model, x, one):
    y = model.a(x)
    (y if one else y.clone()).mul_(2)
    return y


CONSTANTS, ARRAYS = torch.eye(4).unbind(), numpy.eye(4, dtype="float32")
# Each takes the model, the batch's "x", and whether that has one sample.
DIFFERENT = {
    "module": lambda m, x, one: (m.a, m.b)[one](x),
    "parameter": lambda m, x, one: x * (m.a.bias, m.b.bias)[one],
    "buffer": lambda m, x, one: m.a(x) + (m.p, m.q)[one],
    "constant": lambda m, x, one: m.a(x) + CONSTANTS[one],
    "array": lambda m, x, one: m.a(x) + torch.from_numpy(ARRAYS[int(one)]),
    "array_argument": lambda m, x, one: m.a(x) + torch.tensor(ARRAYS[int(one)]),
    "scalar": lambda m, x, one: m.a(x) * (2, 3)[one],
    "numpy_scalar": lambda m, x, one: m.a(x) * numpy.float32(2 + one),
    "earlier_result": lambda m, x, one: (m.a(x), m.b(x))[one],
    "keyword": lambda m, x, one: m.a(x).clamp(**{("min", "max")[one]: 0}),
    "no_grad": without_gradient,
    "detach": lambda m, x, one: m.b(m.a(x).detach() if one else m.a(x)),
    "written_copy": write_a_copy,
    "updated_buffer": lambda m, x, one: ((m.p, m.q)[one].add_(1), m.a(x))[1],
    "assigned_buffer": assign_buffer,
    "custom_gradient": lambda m, x, one: Scale.apply(m.a(x), 2 + one, None),
    "custom_input": lambda m, x, one: Scale.apply(m.a(x), 1, (m.a.bias.sum(), m.b.bias.sum())[one]),
    "hook": lambda m, x, one: hooked(m.a(x), lambda gradient: gradient * (2 + one)),
    "builtin_hook": lambda m, x, one: hooked(m.a(x), (torch.sin, torch.cos)[one]),
    "result_of_hook": lambda m, x, one: hooked(m.a(x), lambda gradient: (gradient * 2, gradient * 3)[one]),
}
SAME = {
    "expand": lambda m, x, one: m.a(x) + (m.p[None] if one else m.p[None].expand(x.shape[0], 4)),
    "contiguous": lambda m, x, one: m.a(x if one else x.contiguous()) + CONSTANTS[0] + torch.from_numpy(ARRAYS[0]),
    "hooks": lambda m, x, one: hooked(hooked(m.a(x), torch.sin) + m.p, torch.cos),
    "custom_gradient": lambda m, x, one: Scale.apply(m.a(x), 2, m.b.bias.sum()),
    "checkpoint": lambda m, x, one: checkpoint(lambda y: m.b(y) * m.a.bias[None], m.a(x), use_reentrant=True),
    "squeeze": lambda m, x, one: m.a(x)[:, :1].squeeze() - x[:, 0],
}


@pytest.fixture
def lows(tmp_path):
    """The lower bound of each varying dimension of a loss, from a trace alone."""

    def of(loss_fn, shape=(3, 4), **options):
        model, batch = Twins(), {"x": torch.ones(shape), "y": torch.ones(shape)}
        fsdpc.export(model, torch.optim.SGD(model.parameters()), batch, tmp_path, loss_fn, precision="fp32", **options)
        return [int(low) for low in re.findall(r"compute.dim s\d from (\d+)", (tmp_path / "model.mlir").read_text())]

    return of


def loss_of(function):
    return lambda model, batch: function(model, batch["x"], bool(batch["x"].shape[0] == 1)).square().mean()


@pytest.mark.parametrize("name", DIFFERENT)
def test_one_sample_is_ruled_out_if_its_branch_differs_in(name, lows):
    assert lows(loss_of(DIFFERENT[name])) == [2]


@pytest.mark.parametrize("name", SAME)
def test_one_sample_stays_if_its_branch_is_a_shortcut(name, lows):
    assert lows(loss_of(SAME[name])) == [1]


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, b: m.a(b["x" if b["x"].shape[0] > 1 else "y"]).mean(),
        lambda m, b: (m.a(b["x"]).mean(), m.b(b["x"]).mean())[bool(b["x"].shape[0] == 1)],
        lambda m, b: (m.a(b["x"]).sum(), 2 if b["x"].shape[0] == 1 else 3),
        lambda m, b: {"loss": m.a(b["x"]).mean(), "one" if b["x"].shape[0] == 1 else "many": b["x"].mean()},
        lambda m, b: BranchInBackward.apply(m.a(b["x"])).mean(),
        lambda m, b: (m.a(b["x"]) + b["y"].squeeze().softmax(0)).mean(),
    ],
    ids=["batch_key", "returned_tensor", "returned_count", "returned_name", "backward", "squeeze"],
)
def test_one_sample_is_ruled_out_if_the_loss_differs_in(loss_fn, lows):
    assert lows(loss_fn) == [2]


@pytest.mark.filterwarnings("ignore:dimension . of 'x' must always be")
@pytest.mark.parametrize(
    ("is_special", "special"),
    [
        (lambda rows, length: length == 1000, (2, 1000)),
        (lambda rows, length: length % 1024 == 1000, (2, 8168)),
        (lambda rows, length: rows * length == 1009 * 7, (7, 1009)),
        (lambda rows, length: rows == 1 and length == 1, (1, 1)),
        (lambda rows, length: rows == 1 and length < 50, (1, 49)),
    ],
)
def test_no_size_of_a_long_range_slips_through(is_special, special, lows):
    def loss_fn(model, batch):
        return (model.a if is_special(*batch["x"].shape[:2]) else model.b)(batch["x"]).mean()

    rows, length, _ = lows(loss_fn, (9, 8190, 4), max_shapes={"x": (9, 8192, 4)})
    assert rows > special[0] or length > special[1]


def test_the_failures_of_a_condition_are_those_that_a_loop_finds(monkeypatch):
    monkeypatch.setattr(conditions, "_ARRAY_SIZE", 64)
    a, b = sympy.symbols("a b", integer=True, positive=True)
    ranges = {a: range(1, 14), b: range(2, 31)}
    for condition in (
        sympy.Ne(a * b, 77),
        sympy.Ne(a, b),
        a * b >= b,
        sympy.Ne(PythonMod(a + b, 41), 0),
        sympy.Or(FloorDiv(b, a) < 29, sympy.Eq(a, 2)),
        sympy.Ne(RoundToInt(ToFloat(b) * 0.5), a + 13),
    ):
        points = [dict(zip(ranges, sizes, strict=True)) for sizes in itertools.product(*ranges.values())]
        expected = [p for p in points if not condition.xreplace({s: sympy.Integer(n) for s, n in p.items()})]
        found = conditions.failures(condition, ranges)
        assert min(len(found), conditions.FEW + 1) == min(len(expected), conditions.FEW + 1)
        for symbol in condition.free_symbols if expected else ():
            assert max(p[symbol] for p in found) == max(p[symbol] for p in expected)


def shifted_losses(model, batch):
    ids = batch["ids"]
    logits, length = model(ids), ids.shape[1]
    pairs = {
        "flatten": (logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()),
        "view": (logits[..., :-1, :].contiguous().view(-1, 9), ids[..., 1:].contiguous().view(-1)),
        "input": (model(ids[:, :-1]).reshape(-1, 9), ids[:, 1:].reshape(-1)),
        "narrow": (logits.narrow(1, 0, length - 1).transpose(1, 2), ids.narrow(1, 1, length - 1)),
        "last": (logits[:, -1], ids[:, 0]),
        "roll": (logits.flatten(0, 1), ids.roll(-1, 1).flatten()),
        "pad": (logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten()),
    }
    return sum(F.cross_entropy(*pair) for pair in pairs.values())


def two_ahead(model, batch):
    return F.cross_entropy(model(batch["ids"])[:, :-2].flatten(0, 1), batch["ids"][:, 2:].flatten())


@pytest.mark.parametrize(
    ("loss_fn", "shortest"), [(shifted_losses, 2), pytest.param(two_ahead, 3, marks=pytest.mark.soak)]
)
def test_shifted_slices_train_at_every_length_that_leaves_a_token(loss_fn, shortest):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    reference, example = copy.deepcopy(model), {"ids": torch.randint(9, (2, 8))}
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    trainer = fsdpc.Trainer(
        model, torch.optim.SGD(model.parameters(), lr=0.1), example, loss_fn, max_shapes={"ids": (2, 16)}
    )
    for shape in itertools.product((1, 2), (shortest, shortest + 1, 9, 16)):
        batch = {"ids": torch.randint(9, shape)}
        optimizer.zero_grad()
        (expected := loss_fn(reference, batch)).backward()
        optimizer.step()
        torch.testing.assert_close(trainer.step(batch).loss, expected.detach())
    torch.testing.assert_close(trainer.state_dict(), reference.state_dict())
    with pytest.raises(fsdpc.StepError, match=rf"must be from {shortest} to 16: .*test_size_branches.py:\d+"):
        trainer.step({"ids": torch.randint(9, (2, shortest - 1))})
