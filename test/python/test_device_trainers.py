"""Trainers give PyTorch's numbers on GPUs, on their stand-in, and on the CPU when it behaves as they do.

It needs no transformers.
"""

import math

import pytest
import torch
from torch import nn

import fsdpc
from models import (
    BATCH,
    Attender,
    Case,
    assert_same_curve,
    assert_same_optimizer_state,
    assert_same_weights,
    dealt,
    numbers,
    optimizer_state_of,
    oracle_on_ranks,
    points,
    predict_tokens,
    rows,
    squared_error,
    tokens,
)
from places import PLACES
from ranks import run_ranks

ATTENDER = Case(Attender, tokens, predict_tokens)
WITH_DROPOUT = Case(lambda: Attender(dropout=0.2, layers=1), tokens, predict_tokens)
WITH_BUFFERS = Case(
    lambda: nn.Sequential(nn.Linear(7, 13, bias=False), nn.BatchNorm1d(13), nn.Linear(13, 1)),
    lambda samples: {key: tensor.view(samples, 4, -1) for key, tensor in points(4 * samples).items()},
    lambda model, batch: squared_error(model, {key: tensor.flatten(0, 1) for key, tensor in batch.items()}),
    per_micro_batch=True,
)
STEPS = 12
ODD_STEP, FREEZING_STEP, BAD_STEP = 4, 8, 3


# Executables cover a shared GPU on the stand-in, so here that is a long test.
JOBS = [
    pytest.param((where, size), marks=[pytest.mark.soak] if place.is_stand_in and place.shares_gpus else [])
    for where, place in PLACES.items()
    for size in ((3,) if place.shares_gpus else (1, 3))
]


@pytest.fixture(params=JOBS, ids=str)
def job(request):
    where, size = request.param
    PLACES[where].require(size)
    return PLACES[where], size


def varied_steps(size):
    steps = dealt(ATTENDER.data(STEPS * size * BATCH), STEPS, size)
    steps[ODD_STEP] = [[rows(steps[ODD_STEP][0][0], 0, 1)], *[[]] * (size - 1)]
    return steps


def steer(model, optimizer, step):
    optimizer.param_groups[0]["lr"] = 1e-3 * (1 + step)
    model.layers[0].requires_grad_(step < FREEZING_STEP)


def train_with_changes(rank, size, place):
    model, _ = ATTENDER.build()
    if place.target == "cuda":
        model.cuda(rank % torch.cuda.device_count())
    optimizer, example = ATTENDER.make_optimizer(model), ATTENDER.data(BATCH)
    options = {**place.options, "device": None, "bucket_bytes": 0}
    trainer = fsdpc.Trainer(model, optimizer, example, ATTENDER.loss_fn, **options)
    assert trainer.device.type == place.target
    views, results = trainer.sharded_state_dict(), []
    for number, step in enumerate(varied_steps(size)):
        steer(model, optimizer, number)
        device = trainer.device if number % 2 else "cpu"
        results.append(trainer.step([{key: tensor.to(device) for key, tensor in each.items()} for each in step[rank]]))
        trainer.evaluate(example)
    assert {results[-1].loss.device, *(view.device for view in views.values())} == {trainer.device}
    return {
        # They are read only now, so later steps must have left them alone.
        "curve": [numbers(result) for result in results],
        "weights": trainer.state_dict(),
        "state": trainer.optimizer_state_dict()["state"],
        "evaluation": trainer.evaluate(example).loss.item(),
        "views": {key: view.cpu().clone() for key, view in views.items()},
        "replayed": trainer.replayed_steps,
    }


def test_follows_a_schedule_an_odd_step_and_freezing(job):
    place, size = job
    (model, optimizer), curve = ATTENDER.build(), []
    for number, step in enumerate(varied_steps(size)):
        steer(model, optimizer, number)
        curve += oracle_on_ranks(ATTENDER, model, optimizer, [step])
    results = run_ranks(size, train_with_changes, place, variables=place.variables)
    assert_same_curve(results[0]["curve"], curve)
    assert_same_weights(results[-1]["weights"], model.state_dict())
    assert_same_optimizer_state(results[-1]["state"], optimizer_state_of(model, optimizer))
    assert_same_curve(results[0]["evaluation"], ATTENDER.loss(model, ATTENDER.data(BATCH)).item())
    for key, tensor in results[0]["weights"].items():
        assert torch.equal(torch.cat([each["views"][key].flatten() for each in results]), tensor.flatten())
    # A new pattern is recorded in its third step. An idle rank makes none, and so leaves the old one's graphs.
    assert results[0]["replayed"] == (0 if not place.replays else 5 if size == 1 else 7)


def train_past_a_bad_step(rank, size, place):
    example, steps = WITH_BUFFERS.data(BATCH), dealt(WITH_BUFFERS.data(6 * size * BATCH), 6, size)
    steps[BAD_STEP][-1][0]["x"][0] = math.inf
    options = {"skip_nonfinite": True, "max_grad_norm": 0.5, **place.options}
    trainer = fsdpc.Trainer(*WITH_BUFFERS.build(), example, WITH_BUFFERS.loss_fn, **options)
    results = [trainer.step(step[rank]) for step in steps]
    assert [result.skipped.item() for result in results] == [number == BAD_STEP for number in range(6)]
    assert trainer.replayed_steps == (4 if place.replays else 0)
    return trainer.state_dict(), trainer.optimizer_state_dict()["state"]


def test_a_skipped_step_leaves_weights_buffers_and_step_counts_alone(job):
    place, size = job
    (model, optimizer), steps = WITH_BUFFERS.build(), dealt(WITH_BUFFERS.data(6 * size * BATCH), 6, size)
    oracle_on_ranks(WITH_BUFFERS, model, optimizer, steps[:BAD_STEP] + steps[BAD_STEP + 1 :], max_grad_norm=0.5)
    weights, state = run_ranks(size, train_past_a_bad_step, place, variables=place.variables)[-1]
    assert_same_weights(weights, model.state_dict())
    assert_same_optimizer_state(state, optimizer_state_of(model, optimizer))


def train_with_dropout(_rank, _size, place, precision, folder):
    batch = WITH_DROPOUT.data(BATCH)

    def make(**options):
        model = WITH_DROPOUT.build()[0]
        # With one batch and weights that stay, only the masks can change the loss.
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        options = {"precision": precision, "seed": 3, **place.options, **options}
        return fsdpc.Trainer(model, optimizer, batch, WITH_DROPOUT.loss_fn, **options)

    first, curve = make(), []
    for step in range(6):
        if step == 3:
            first.save(folder, wait=False)
        curve.append(numbers(first.step(batch)))
    first.wait_for_save()
    second = make(cuda_graphs=False)
    second.load(folder)
    return curve, [numbers(second.step(batch)) for _ in range(3)], second.replayed_steps


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_graph_draws_new_masks_and_a_resume_without_one_draws_the_same(job, precision, tmp_path):
    place, size = job
    curve, resumed, replayed = run_ranks(
        size, train_with_dropout, place, precision, tmp_path, variables=place.variables
    )[0]
    assert len({loss for loss, _ in curve}) == len(curve)
    assert_same_curve([loss for loss, _ in resumed], [loss for loss, _ in curve[3:]])
    # On a GPU, attention's backward sums in any order, and rounds the sums.
    tolerance = 2**-10 if precision == "bf16" else 2e-5
    torch.testing.assert_close(torch.tensor(resumed), torch.tensor(curve[3:]), rtol=tolerance, atol=0)
    assert replayed == 0


def solve(model, batch):
    """The host reads whether the inversion has worked."""
    return (model(batch["x"]) @ torch.linalg.inv(model.weight[:, :3] + 3 * torch.eye(3))).square().mean()


WAITING = Case(lambda: nn.Linear(7, 3), points, solve)


def train_with_a_wait(rank, size, place):
    trainer = fsdpc.Trainer(*WAITING.build(), WAITING.data(BATCH), WAITING.loss_fn, **place.options)
    curve = [numbers(trainer.step(step[rank])) for step in dealt(WAITING.data(6 * size * BATCH), 6, size)]
    # A capture that was left open would fail these.
    assert torch.randn(8, device=trainer.device).isfinite().all()
    return curve, trainer.replayed_steps


def test_a_step_that_waits_for_the_gpu_runs_without_a_graph(job):
    place, size = job
    if place.target != "cuda":
        pytest.skip("only a GPU's capture forbids a wait")
    expected = oracle_on_ranks(WAITING, *WAITING.build(), dealt(WAITING.data(6 * size * BATCH), 6, size))
    curve, replayed = run_ranks(size, train_with_a_wait, place, variables=place.variables)[0]
    assert_same_curve(curve, expected)
    assert replayed == 0
