"""Code that is easy to split wrongly gives PyTorch's gradients, also where the ranks' batches differ in size."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fsdpc
from models import Case, assert_same_curve, assert_same_weights, numbers, oracle_on_ranks, rows
from ranks import run_ranks
from scribe import name_of

WIDTH, TOKENS = 8, 6


def evenly(tokens):
    return (torch.arange(1, 5) * tokens.shape[0] // 4).int()


def scaled_between_experts(model, x):
    tokens = x.flatten(0, 1)
    ends = (x[0, 0, :4].gt(0) * 0 + evenly(tokens)).int()
    return F.grouped_mm(F.grouped_mm(tokens, model.experts, offs=ends) * x.shape[1], model.experts, offs=ends)


IDIOMS = {
    "a slice of a vector": lambda model, x: x + model.vector[3 : 3 + WIDTH] * model.vector[-WIDTH:],
    "a slice with a step": lambda model, x: x * model.vector[: 2 * WIDTH : 2],
    "a slice of a weight": lambda model, x: F.linear(x, model.layer.weight[1:]),
    "a number over a sum": lambda model, x: torch.div(2.0, x.square().sum(1)),
    "a sum of truth values": lambda model, x: x.gt(0).sum(1, dtype=torch.bool).float() * model.layer.bias,
    "an infinite sum": lambda model, x: (x.detach().sum(1) / 0).clamp(-1, 1) * model.layer.bias,
    "stacked and selected": lambda m, x: torch.stack([x, x.sin()], 2)[:, :, 1] * x.unflatten(2, (2, 4))[:, :, 0, :1],
    "experts of fixed capacity": lambda m, x: F.grouped_mm(x.flatten(0, 1), m.experts, offs=evenly(x.flatten(0, 1))),
    "a size between experts": scaled_between_experts,
}


class Idioms(nn.Module):
    """Each idiom has parameters of its own, whose names a mismatch then gives."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({name: nn.Module() for name in IDIOMS})
        for part in self.parts.values():
            part.layer = nn.Linear(WIDTH, WIDTH)
            part.vector = nn.Parameter(torch.randn(3 * WIDTH))
            part.experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 4)

    def forward(self, x):
        results = (IDIOMS[name](part, part.layer(x)) for name, part in self.parts.items())
        return sum(each.sin().reshape(x.shape[0], -1).sum(1) / 50 for each in results)


CASE = Case(
    Idioms,
    lambda samples: {"x": torch.randn(samples, TOKENS, WIDTH)},
    lambda model, batch: model(batch["x"]).mean(),
    lambda model: torch.optim.SGD(model.parameters(), lr=1),
    per_micro_batch=True,
)


def steps():
    data = CASE.data(8)
    return [[[rows(data, 0, 3)], [{"x": data["x"][3:5, :4]}]], [[], [rows(data, 5, 3)]]]


def train(rank, size, mesh):
    trainer = fsdpc.Trainer(*CASE.build(), CASE.data(3), CASE.loss_fn, mesh=mesh, max_shapes={"x": (3, TOKENS, WIDTH)})
    return [numbers(trainer.step(step[rank])) for step in steps()], trainer.state_dict()


@pytest.mark.parametrize("mesh", [{"tensor": 2}, {"context": 2}, {"expert": 2}], ids=name_of)
def test_idioms_match_pytorch(mesh):
    model, optimizer = CASE.build()
    expected = oracle_on_ranks(CASE, model, optimizer, steps())
    curve, weights = run_ranks(2, train, mesh)[0]
    assert_same_weights(weights, model.state_dict())
    assert_same_curve(curve, expected)


def select_after_a_lookup(model, batch):
    looked_up = model(batch["x"]).gather(2, batch["at"] * 1)
    return looked_up[looked_up > 0].sum(), 1


def fail_in_the_middle(rank, size):
    model, batch = nn.Linear(WIDTH, WIDTH), CASE.data(2) | {"at": torch.zeros(2, TOKENS, 1, dtype=torch.long)}
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = fsdpc.Trainer(model, optimizer, batch, select_after_a_lookup, mesh={"tensor": 2})
    batch["at"][:, -1] = 99
    with pytest.raises(fsdpc.StepError, match=r"rank 1: .*out of bounds"):
        trainer.step(batch)


def test_an_error_is_named_beside_those_that_follow_from_it():
    run_ranks(2, fail_in_the_middle)
