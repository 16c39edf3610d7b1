"""A number that keeps changing becomes an input of the program."""

import copy
import math

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fsdpc
from models import assert_same_curve, numbers, oracle_step
from ranks import run_ranks
from test_python_state import BATCH, Net, adamw, assert_follows, classify


def test_annealed_arguments_of_functions_become_inputs(programs):
    def function(m, h):
        h = F.leaky_relu(h, m.rate) * float(m.rate) * torch.tensor([m.rate, 1 - m.rate, 2]).prod()
        return h + isinstance(m.rate, float)

    def build():
        model = Net(function, rate=0.1)
        return model, classify, lambda step: setattr(model, "rate", 0.1 + step / 10)

    assert_follows(build, 4)
    assert len(programs) == 2


def test_annealed_noise_becomes_an_input_and_keeps_its_distribution(programs):
    def loss_fn(m, b):
        ones = torch.ones(100, 100, 2)
        dropped = F.dropout1d(ones, m.rate)
        return {
            "loss": classify(m, b),
            "kept": (dropped[..., 0] * dropped[..., 1] > 0).float().mean(),
            "mean": dropped.mean(),
            "drawn": torch.empty(10_000).bernoulli_(m.rate).mean(),
            # The logit of one class's share is the difference of two Gumbel draws, over the temperature.
            "spread": F.gumbel_softmax(ones, tau=4 * m.rate)[..., 0].logit().std() * 3**0.5 / math.pi,
        }

    model = Net(rate=0.3)
    trainer = fsdpc.Trainer(model, adamw(model), BATCH, loss_fn)
    for rate in (0.3, 0.4, 0.5, 0.6):
        model.rate = rate
        metrics = {name: each.item() for name, each in trainer.step(BATCH).metrics.items()}
        assert metrics == pytest.approx({"kept": 1 - rate, "mean": 1, "drawn": rate, "spread": 0.25 / rate}, abs=0.04)
    assert len(programs) == 2


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -ctx.strength, None


def test_numbers_that_keep_changing_become_inputs_of_one_program(programs):
    def build():
        def function(model, h):
            assert isinstance(model.temperature, float)
            assert model.temperature > 0
            # A Python number does not widen a tensor, not even one of no dimensions.
            halved, whole = h.bfloat16().sum() * model.temperature, (h > 0).int()
            products = halved, whole * model.temperature, whole * model.step, whole / (model.step + 1)
            assert [each.dtype for each in products] == [torch.bfloat16, torch.float32, torch.int32, torch.float32]
            h = h + (products[1] + products[2] + products[3]) / 9
            h = Reverse.apply(h / model.temperature, model.strength) * model.betas[1] + model.offsets
            h = checkpoint(lambda x: (x * model.temperature).sin(), h, use_reentrant=False)
            h = h * math.cos(model.step / 10) * numpy.exp(-model.step / 50) + (h > model.temperature / 9) * model.step
            h = torch.add(h, h.sin(), alpha=model.strength).clamp(min=-2, max=model.temperature)
            return h.mul_(model.temperature) + (1 - model.strength) ** h.detach() + torch.tensor(model.temperature)

        def loss_fn(model, batch):
            return classify(model, batch) * weight + model.last.weight.square().sum() * model.options["decay"]

        def change(step):
            nonlocal weight
            model.temperature, model.strength, weight = 2 * 0.9**step, numpy.float64(step / 10), 1 / (1 + step)
            model.step, model.betas, model.options = step, (0.9, 1 + step / 7), {"decay": step / 100}
            model.offsets.data.fill_(step / 5)[1] = -1

        model, weight = Net(function, offsets=torch.zeros(5)), 1.0
        return model, loss_fn, change

    assert_follows(build, 6)
    assert len(programs) == 2


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(lambda m, h: h * min(1.0, m.value / 2.5), 3, id="a comparison"),
        pytest.param(lambda m, h: h * [1, 3][int(m.value / 3)], 3, id="a conversion", marks=pytest.mark.soak),
        pytest.param(lambda m, h: F.softplus(h, m.value), 5, id="an argument", marks=pytest.mark.soak),
        pytest.param(lambda m, h: h * m.value if type(m.value) is float else h, 5, id="a type", marks=pytest.mark.soak),
    ],
)
def test_a_use_of_a_number_that_cannot_be_an_input_is_followed_by_a_new_trace(function, expected, programs):
    def build():
        model = Net(function)
        return model, classify, lambda step: setattr(model, "value", step + 0.25)

    assert_follows(build, 5)
    assert len(programs) == expected


def test_evaluate_follows_too_and_a_loss_may_read_the_trainers_step(programs):
    def loss_fn(model, batch):
        return classify(model, batch) * model.scale / (1 + (trainer.completed_steps if trainer else 0))

    model, trainer = Net(scale=1.0), None
    reference = copy.deepcopy(model)
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters(), lr=0), BATCH, loss_fn)
    for step in range(4):
        model.scale = 1.0 + step
        model.train(step % 2 == 0)
        torch.testing.assert_close(trainer.evaluate(BATCH).loss, classify(reference, BATCH).detach())
        model.train()
        torch.testing.assert_close(trainer.step(BATCH).loss, classify(reference, BATCH).detach())
    assert len(programs) <= 5


@pytest.mark.soak
def test_inputs_round_as_python_numbers_do_under_autocast():
    model = Net(lambda m, h: (h / m.temperature).softmax(1) * m.temperature, temperature=1.0)
    reference = copy.deepcopy(model)
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters(), lr=0), BATCH, classify, precision="bf16")
    for temperature in (1.0, 0.37, 3.3):
        model.temperature = reference.temperature = temperature
        with torch.autocast("cpu"):
            expected = classify(reference, BATCH).detach()
        # The result has bfloat16's eight bits at best.
        torch.testing.assert_close(trainer.step(BATCH).loss, expected, rtol=2**-8, atol=0)


def test_an_annealed_dropout_drops_its_share_in_one_program(programs):
    def loss_fn(model, batch):
        kept = model.drop(torch.ones(20000))
        return {
            "loss": classify(model, batch),
            "dropped": (kept == 0).float().mean(),
            "mean": kept.mean(),
            "p": model.drop.p,
        }

    model = Net()
    trainer = fsdpc.Trainer(model, adamw(model), BATCH, loss_fn)
    for p in (0.1, 0.3, 0.6):
        model.drop.p = p
        metrics = trainer.step(BATCH).metrics
        assert metrics["p"].item() == pytest.approx(p)
        # Five standard deviations.
        assert metrics["dropped"].item() == pytest.approx(p, abs=0.018)
        assert metrics["mean"].item() == pytest.approx(1, abs=0.045)
    assert len(programs) == 2


def anneal_on_ranks(rank, size):
    model = Net(lambda m, h: h / m.temperature, temperature=1.0)
    trainer = fsdpc.Trainer(model, adamw(model), BATCH, classify)
    own = [
        {key: each[start:stop] for key, each in BATCH.items()} for start, stop in [[(0, 1), (1, 4)], [], [(4, 6)]][rank]
    ]
    curve = []
    # One rank alone changes it. From then on, that one has an input where the others have a constant.
    model.temperature = 0.5 if rank == 1 else 1.0
    with pytest.raises(fsdpc.StepError, match=r"the ranks disagree on the model's code.*test_annealing.py"):
        trainer.step(own)
    for step in range(4):
        model.temperature = 1.0 + step
        curve.append(numbers(trainer.step(own)))
    model.temperature = 7.0 + rank
    with pytest.raises(fsdpc.StepError, match=r"the Python number temperature: rank 0 has 7.0, and rank 1 has 8.0"):
        trainer.step(own)
    model.temperature, last = 5.0, model.last
    model.last = nn.Linear(5, 3) if rank == size - 1 else last
    with pytest.raises(fsdpc.StepError, match=r"rank 2: the parameter 'last.weight' was replaced"):
        trainer.step(own)
    model.last = last
    return [*curve, numbers(trainer.step(own))]


def test_ranks_anneal_together_or_all_get_an_error():
    model, expected = Net(lambda m, h: h / m.temperature), []
    optimizer = adamw(model)
    for step in range(5):
        model.temperature = 1.0 + step
        expected.append(oracle_step(model, optimizer, classify(model, BATCH)))
    for curve in run_ranks(3, anneal_on_ranks):
        assert_same_curve(curve, expected)
