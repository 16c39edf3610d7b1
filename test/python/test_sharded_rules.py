"""Random optimizers, which mix work on parts, on every rank and on one, beside the same optimizers in one process."""

import random

import pytest
import torch
from torch import nn

import fsdpc
from ranks import run_ranks

STEPS = 3
# These are too large to be whole on every rank, and no number of ranks divides all their sides.
SHAPES = [(47, 40), (40, 40), (16, 80), (5, 301), (64, 36)]
BLOCK = 64


def blocks_scaled(x):
    if x.numel() % BLOCK:
        return x
    blocks = x.reshape(-1, BLOCK)
    return (blocks / (1 + blocks.abs().amax(1, keepdim=True))).reshape(x.shape)


def kept(state, key, value):
    """A running mean in the state, which starts from zeros."""
    if key not in state:
        state[key] = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    return state[key].lerp_(value, 0.4)


# Each takes two tensors of the parameter's shape and a function that keeps state, and gives another.
OPERATIONS = [
    lambda a, b, keep: a * b.tanh() + b,
    lambda a, b, keep: torch.atan2(a, 1 + b.abs()),
    lambda a, b, keep: torch.where(a > b, a, 0.5 * b),
    lambda a, b, keep: keep(a) - b,
    lambda a, b, keep: a / (1 + keep(b.norm())),
    lambda a, b, keep: a - keep(b.mean(0)),
    lambda a, b, keep: a - keep(b.amax(1, keepdim=True)),
    lambda a, b, keep: a + b.amin(0) - b.min(),
    lambda a, b, keep: a + keep(b.mean(1))[:, None] * b.mean(0),
    lambda a, b, keep: a - b[0] + b[1, 2],
    lambda a, b, keep: a + b.t().reshape(a.shape),
    lambda a, b, keep: a + b.flip(0).cumsum(1) / b.shape[1],
    lambda a, b, keep: keep(a @ b.t()) @ a / a.numel(),
    lambda a, b, keep: (keep(b.t() @ b) @ a.t()).t() / a.numel(),
    lambda a, b, keep: a * (b @ b.t()).diagonal().mean().sqrt().tanh(),
    lambda a, b, keep: a + keep((a @ b.t()).mean(0))[:, None] / a.shape[1],
    lambda a, b, keep: blocks_scaled(a) + keep(blocks_scaled(b)),
    lambda a, b, keep: a * (b > 0).sum() / b.numel(),
    lambda a, b, keep: a + torch.ones(a.shape, dtype=a.dtype, device=a.device) / (1 + b.var()),
]


class RandomOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters, seed):
        super().__init__(parameters, {"lr": 0.05})
        draw = random.Random(seed)
        # The seeds go through all operations, which come beside others at random.
        numbers = [seed % len(OPERATIONS), *draw.choices(range(len(OPERATIONS)), k=3)]
        draw.shuffle(numbers)
        self.recipe = tuple((number, draw.randrange(2 + place)) for place, number in enumerate(numbers))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                values, state = [p, 30 * p.grad], self.state[p]
                for place, (number, other) in enumerate(self.recipe):
                    keep = lambda value, place=place, state=state: kept(state, f"mean{place}", value)  # noqa: E731
                    values.append(OPERATIONS[number](values[-1], values[other], keep))
                p.sub_(values[-1].tanh(), alpha=group["lr"])


def loss(model, batch):
    outputs = sum((batch["x"][:, : w.shape[1]] @ w.t()).tanh().mean(1) for w in model)
    return (outputs - 1).square().mean()


def build(seeds, dtype):
    torch.manual_seed(0)
    model = nn.ParameterList(0.1 * torch.randn(SHAPES[seed % len(SHAPES)], dtype=dtype) for seed in seeds)
    optimizers = [RandomOptimizer([w], seed) for w, seed in zip(model, seeds, strict=True)]
    return model, optimizers, torch.randn(STEPS, 12, 301, dtype=dtype)


def train(rank, size, seeds, dtype, options):
    model, optimizers, data = build(seeds, dtype)
    batches = [{"x": step.chunk(size)[rank]} for step in data]
    trainer = fsdpc.Trainer(model, optimizers, batches[0], loss, skip_nonfinite=True, stress=True, **options)
    for batch in batches:
        assert trainer.step({"x": batch["x"] * torch.nan}).skipped
        assert not trainer.step(batch).skipped
    return trainer.state_dict(), trainer.optimizer_state_dict()["state"]


CASES = {
    "flat": (3, torch.float64, {}),
    "rows": (3, torch.float32, {"layout": "per_param"}),
    "alone": (1, torch.float32, {}),
    "resident": (2, torch.float64, {"strategy": "shard_optimizer", "layout": "per_param", "bucket_bytes": 0}),
    "replicas": (2, torch.float32, {"strategy": "no_shard"}),
    "hybrid": (4, torch.float64, {"strategy": "hybrid_shard", "shard_size": 2}),
}


@pytest.mark.parametrize("first_seed", [0, 100, 200], ids="seed{}".format)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.soak(but="flat-seed0")
def test_random_optimizers_match_pytorch_and_a_skipped_step_changes_nothing(name, first_seed):
    size, dtype, options = CASES[name]
    seeds = range(first_seed, first_seed + len(OPERATIONS))
    model, optimizers, data = build(seeds, dtype)
    for step in data:
        model.zero_grad()
        loss(model, {"x": step}).backward()
        for optimizer in optimizers:
            optimizer.step()
    states = {str(number): each.state[w] for number, (w, each) in enumerate(zip(model, optimizers, strict=True))}
    expected = model.state_dict(), {name: state for name, state in states.items() if state}
    tolerance = 1e-10 if dtype == torch.float64 else 1e-4
    for actual in run_ranks(size, train, seeds, dtype, options):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
