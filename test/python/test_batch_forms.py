"""Batches as collators give them: any containers, with texts, numbers and None, and keys that some of them lack."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import BatchEncoding

import fsdpc
from models import adamw, assert_same_curve, assert_same_weights, numbers, oracle_step
from ranks import run_ranks

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Example:
    inputs: dict
    target: torch.Tensor
    names: list
    weight: float
    extra: torch.Tensor | None = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.side, self.norm = nn.Linear(7, 5), nn.Linear(3, 5), nn.LayerNorm(5)


def build():
    torch.manual_seed(0)
    model = Net()
    return model, adamw(model)


def error(model, x, y):
    return F.mse_loss(model.norm(model.body(x)), y)


FORMS = {
    "tuple": (lambda x, y, n: (x, y), lambda model, batch: error(model, *batch)),
    "list": (lambda x, y, n: [[x], y, None], lambda model, batch: error(model, batch[0][0], batch[1])),
    "named": (lambda x, y, n: Pair(x, y), lambda model, batch: error(model, batch.x, batch.y)),
    "tensor": (lambda x, y, n: torch.cat([x, y], 1), lambda model, batch: error(model, batch[:, :7], batch[:, 7:])),
    "encoding": (
        lambda x, y, n: BatchEncoding({"x": x, "y": y, "texts": [f"text {n}"] * len(x), "mask": None, "longest": n}),
        lambda model, batch: error(model, batch.x, batch["y"]) * (2 if batch["mask"] is None else 1),
    ),
    "dataclass": (
        lambda x, y, n: Example({"x": (x,), "task": "a"}, y, [str(n)] * len(x), 0.5 + n),
        lambda model, b: b.weight * error(model, b.inputs["x"][0] * (2 if b.inputs["task"] == "a" else 3), b.target),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_any_container_is_a_batch_and_what_is_not_read_costs_no_trace(name, programs):
    make, loss = FORMS[name]
    (model, optimizer), (x, y) = build(), torch.randn(9, 12).split([7, 5], 1)
    trainer = fsdpc.Trainer(*build(), make(x[:3], y[:3], 0), loss)
    parts = [(slice(0, 3),), (slice(3, 5), slice(5, 6)), (slice(6, 9),)]
    for number, slices in enumerate(parts):
        micro_batches = [make(x[each], y[each], number) for each in slices]
        whole = slice(slices[0].start, slices[-1].stop)
        result = trainer.step(micro_batches if len(slices) > 1 else micro_batches[0])
        assert_same_curve(numbers(result), oracle_step(model, optimizer, loss(model, make(x[whole], y[whole], number))))
    assert_same_weights(trainer.state_dict(), model.state_dict())
    assert len(programs) == 1


def test_a_value_that_the_step_reads_chooses_the_program(programs):
    def loss(model, batch):
        return error(model, batch["x"] * len(batch["task"]), batch["y"]) * (
            batch["k"] if isinstance(batch["k"], int) and batch["k"] > 1 else 1
        )

    (model, optimizer), batch = build(), {"x": torch.randn(2, 7), "y": torch.randn(2, 5), "task": "a", "k": 1}
    trainer = fsdpc.Trainer(*build(), batch, loss)
    for change in ({}, {"task": "long"}, {"k": 3}, {}, {"task": "long"}):
        expected = oracle_step(model, optimizer, loss(model, batch | change))
        assert_same_curve(numbers(trainer.step(batch | change)), expected)
    assert len(programs) == 3
    with pytest.raises(fsdpc.StepError, match="reads 'task', and its micro-batches differ"):
        trainer.step([batch, batch | {"task": "b"}])


def with_marks(model, batch):
    hidden = model.body(batch["x"])
    if batch.get("marks") is not None:
        hidden = hidden.masked_scatter(batch["marked"][:, None], model.side(batch["marks"]))
    return F.mse_loss(model.norm(hidden), batch["y"])


# For each step and rank: how many of its three samples have a mark, and how a batch without any says so.
MARKS = [[0, 0, 0], [1, 0, 0], [0, 2, 1], [0, 0, 0], [3, 0, 3], [0, 1, 0]]
NOTHING = [{}, {"marks": None}, {"marks": torch.empty(0, 3)}]


def marked_steps(size):
    torch.manual_seed(1)
    steps = []
    for number, counts in enumerate(MARKS):
        steps.append([])
        for rank, count in enumerate(counts[:size]):
            batch = {"x": torch.randn(3, 7), "y": torch.randn(3, 5), "marked": torch.arange(3) < count}
            kinds = NOTHING if any(counts[:size]) else NOTHING[:2]
            steps[-1].append(
                batch | ({"marks": torch.randn(count, 3)} if count else kinds[(number + rank) % len(kinds)])
            )
    return steps


def train_with_marks(rank, size):
    steps = marked_steps(size)
    trainer = fsdpc.Trainer(*build(), steps[0][rank], with_marks)
    curve = [numbers(trainer.step(step[rank])) for step in steps]
    with pytest.raises(fsdpc.StepError, match="'y' is empty or absent in some micro-batches only"):
        trainer.step([steps[0][rank], {key: value for key, value in steps[0][rank].items() if key != "y"}])
    return curve, trainer.state_dict(), trainer.evaluate(steps[1][rank]).loss.item()


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.soak(but="3")
def test_a_key_may_be_absent_none_or_empty_on_some_ranks_or_on_all(size):
    def joined(step):
        keys = {key for batch in step for key, value in batch.items() if value is not None}
        return {key: torch.cat([batch[key] for batch in step if batch.get(key) is not None]) for key in keys}

    (model, optimizer), steps = build(), list(map(joined, marked_steps(size)))
    expected = [oracle_step(model, optimizer, with_marks(model, whole)) for whole in steps]
    curve, weights, evaluated = run_ranks(size, train_with_marks)[-1]
    assert_same_curve(curve, expected)
    assert_same_weights(weights, model.state_dict())
    assert evaluated == pytest.approx(with_marks(model, steps[1]).item(), rel=1e-5)


def test_tensors_in_an_unknown_object_are_refused_by_name():
    class Bag:
        def __init__(self):
            self.x = torch.ones(2, 7)

    with pytest.raises(fsdpc.CaptureError, match=r"Bag as 'bag'.*dataclass"):
        fsdpc.Trainer(
            *build(), {"y": torch.ones(2, 5), "bag": Bag()}, lambda model, b: error(model, b["bag"].x, b["y"])
        )
