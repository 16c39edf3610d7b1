"""The checks that other tests and the benchmarks rely on reject seeded faults."""

import dataclasses
import math
import os
import runpy
import signal
import sys

import pytest
import torch

from bounds import bound_for_bf16, bound_for_muon, pytorchs_run
from models import (
    BATCH,
    CASES,
    LENGTH,
    Case,
    Gated,
    assert_same_curve,
    clouds,
    dealt,
    oracle_on_ranks,
    squared_error,
    tokens,
)
from programs import ROOT
from ranks import run_ranks
from scenarios import muon

LEARNING = runpy.run_path(str(ROOT / "benchmarks" / "learning.py"))


def end_as(rank, _size, how):
    if rank == 0 or how == "return":
        return rank
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exit":
        os._exit(0)
    if how == "fail late":
        # A process flushes its streams after its function has returned.
        sys.stdout = type("Stream", (), {"flush": lambda _: os._exit(3)})()
        return rank
    raise ValueError(how)


@pytest.mark.parametrize(
    ("how", "dying", "message"),
    [
        ("kill", None, r"rank 1 ended with signal 9 \(Killed\) without returning"),
        ("exit", None, "rank 1 ended with status 0 without returning"),
        ("fail late", None, "rank 1 ended with status 3 after returning"),
        ("raise", {1: 0}, "(?s)rank 1 raised.*ValueError"),
        ("return", {1: 0}, "rank 1 ended with status 0 after returning, but should have died"),
        ("kill", {1: -signal.SIGTERM}, "should have died with signal 15"),
    ],
)
def test_a_rank_that_ends_otherwise_than_the_test_expects_fails_it(how, dying, message):
    with pytest.raises(AssertionError, match=message):
        run_ranks(2, end_as, how, dying=dying)


def test_a_rank_may_die_as_the_test_expects():
    assert run_ranks(2, end_as, "kill", dying={1: -signal.SIGKILL}) == [0, None]


def test_the_oracle_pads_its_global_batch_and_takes_no_count():
    torch.manual_seed(1)
    steps = [[[tokens(2, 5), tokens(1, LENGTH)], [], [tokens(3, 2)]]]

    def curve_of(**changes):
        case = dataclasses.replace(CASES["llama"], **changes)
        return oracle_on_ranks(case, *case.build(), steps)

    whole = curve_of(count=None)
    assert_same_curve(whole, curve_of(per_micro_batch=True, count=lambda batch: batch["labels"][:, 1:].numel()))
    with pytest.raises(AssertionError):
        assert_same_curve(whole, curve_of(per_micro_batch=True))


def with_setting(case, change):
    def make_optimizer(model):
        made = case.make_optimizer(model)
        for group in (made[0] if isinstance(made, list) else made).param_groups:
            group.update(change(group))
        return made

    return dataclasses.replace(case, make_optimizer=make_optimizer)


def with_gradients_scaled(case, factor):
    def loss_fn(model, batch):
        loss = case.loss(model, batch)
        return factor * loss + (1 - factor) * loss.detach()

    return dataclasses.replace(case, loss_fn=loss_fn)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("rounding", ["muon", "bf16"])
def test_a_bound_rejects_seeded_faults(rounding, size):
    case = Case(Gated, clouds, squared_error, muon) if rounding == "muon" else CASES["llama"]
    steps = dealt(case.data(4 * size * BATCH), 4, size)
    bound = (bound_for_muon if rounding == "muon" else bound_for_bf16)(case, steps)

    def run(case, steps=steps):
        return pytorchs_run(case, steps, autocast=rounding == "bf16")

    curve, weights = run(case)
    bound.check(curve, weights)
    faults = {
        "a dropped rank": run(case, [step[:-1] for step in steps]),
        "a wrong learning rate": run(with_setting(case, lambda group: {"lr": 1.1 * group["lr"]})),
        "no momentum": run(with_setting(case, lambda _: {"momentum": 0, "betas": (0, 0.95)})),
    }
    for _, wrong_weights in faults.values():
        # The weights alone must show the fault.
        with pytest.raises(AssertionError, match="the weights are"):
            bound.check(curve, wrong_weights)
    # Neither optimizer's update depends on the gradient's scale.
    with pytest.raises(AssertionError, match="the norms are"):
        bound.check(*run(with_gradients_scaled(case, 1.05)))
    with pytest.raises(AssertionError, match="the losses are"):
        # In bf16, this is what leaving out a router's balance loss does.
        bound.check([(loss * (1 - (2**-11 if rounding == "bf16" else 2**-7)), norm) for loss, norm in curve], weights)
    with pytest.raises(AssertionError, match="did not round"):
        bound.check(bound.exact_curve, bound.exact_weights)


def benchmark_losses(learning_rate, updates=6):
    """A benchmark's run in small: fresh random tokens in each step, and AdamW for the first `updates` steps."""
    case = CASES["llama"]
    model = case.build()[0]
    optimizer, steps = torch.optim.AdamW(model.parameters(), learning_rate), dealt(case.data(6 * BATCH), 6, 1)
    return [
        oracle_on_ranks(case, model, [optimizer] * (step < updates), [steps[number]])[0][0]
        for step, number in enumerate(LEARNING["batch_numbers"](6))
    ]


@pytest.mark.parametrize("tolerance", ["FP32", "BF16"])
def test_the_benchmarks_check_rejects_a_system_that_learns_less(tolerance):
    def check(ours, peer):
        LEARNING["check_learning"]({"ours": ours, "peer": peer}, "peer", LEARNING[tolerance])

    right, idle = benchmark_losses(1e-5), benchmark_losses(0)
    check([loss * (1 + 1e-5) for loss in right], right)
    for wrong in (idle, benchmark_losses(0.9e-5), benchmark_losses(1e-5, updates=3), [*right[:-1], math.nan]):
        with pytest.raises(SystemExit, match=r"fell by .* with ours, but by .* with peer"):
            check(wrong, right)
    with pytest.raises(SystemExit, match="peer learned nothing"):
        check(idle, idle)
    with pytest.raises(SystemExit, match="step 1's loss"):
        check([loss + 0.1 for loss in right], right)
