"""What the runtime does with the state and rules of an optimizer that it does not know."""

import dataclasses
import math

import pytest
import torch
from torch import nn

import fsdpc
from models import (
    BATCH,
    CASES,
    Case,
    assert_identical,
    assert_same_curve,
    assert_same_weights,
    dealt,
    numbers,
    optimizer_state_of,
    oracle_on_ranks,
    oracle_step,
    points,
    rows,
    squared_error,
)
from places import PLACES
from programs import BIN, fail, succeed
from ranks import run_ranks
from runs import command_for, run_executable, train


class Factored(torch.optim.Optimizer):
    """It has state of each kind, a counter in its group, an option, and no setting named `lr`.

    The samples under test/formats were written with it, so what it computes must stay as it is.
    """

    def __init__(self, params, rate=0.05, decay=0.5, damps=True):
        super().__init__(params, {"rate": rate, "decay": decay, "damps": damps, "ticks": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["ticks"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                state, matrix = self.state[p], p.grad.view(len(p), -1)
                if not state:
                    state.update(count=0, mean=torch.zeros_like(p), rows=p.new_ones(len(p), 1))
                state["count"] += 1
                state["mean"].lerp_(p.grad, 1 / state["count"])
                state["rows"].mul_(group["decay"]).add_(matrix.square().sum(1, keepdim=True))
                step = (state["mean"].view_as(matrix) / state["rows"].sqrt()).view_as(p)
                p.sub_(step, alpha=group["rate"] / (group["ticks"] if group["damps"] else 1))


def mlp_with(kind, **options):
    return dataclasses.replace(CASES["mlp"], make_optimizer=lambda model: kind(model.parameters(), **options))


def trainer_of(case, **options):
    return fsdpc.Trainer(*case.build(), case.data(BATCH), case.loss_fn, **options)


FACTORED = mlp_with(Factored)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("factored")
    fsdpc.export(*FACTORED.build(), FACTORED.data(BATCH), folder, FACTORED.loss_fn, precision="fp32")
    return folder


def test_an_executable_trains_with_it_and_resumes_on_other_ranks(export, tmp_path):
    data, (model, optimizer) = FACTORED.data(36), mlp_with(Factored, rate=0.1).build()
    resumable = "--checkpoint-dir", tmp_path, "--global-batch", 6
    curve = run_executable(export, data, 2, 2, "--setting", "rate=0.1", *resumable)[0]
    curve += run_executable(export, data, 3, 4, *resumable, compiler_flags=["--layout=per_param"])[0]
    listing = succeed(BIN / "fsdp-ckpt", "inspect", tmp_path).stdout
    assert "factored group of 8: damps=true decay=0.5 rate=0.1 ticks=4.0" in listing
    assert "4 updates, state (count, mean, rows)" in listing
    trainer = fsdpc.Trainer(*FACTORED.build(), rows(data, 0, 6), FACTORED.loss_fn)
    trainer.load(tmp_path)
    curve += [numbers(trainer.step(rows(data, 6 * step, 6))) for step in (4, 5)]

    losses = (FACTORED.loss(model, rows(data, 6 * step, 6)) for step in range(6))
    assert_same_curve(curve, [oracle_step(model, optimizer, loss) for loss in losses])
    assert_same_weights(trainer.state_dict(), model.state_dict())
    torch.testing.assert_close(trainer.optimizer_state_dict()["state"], optimizer_state_of(model, optimizer))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lr", 0.1], "--lr: this model's optimizer has no such setting; it has decay, rate, ticks"),
        (["--setting", "damps=0"], "the update was traced for one value of 'damps'"),
        (["--setting", "rate"], "'rate' is not NAME=NUMBER"),
        (["--setting", "rate=nan"], "'rate=nan' is not NAME=NUMBER"),
        (["--warmup-steps", 2], "scale the setting 'lr', which this model's optimizer does not have"),
    ],
)
def test_a_flag_for_a_setting_that_it_lacks_is_refused(flags, message, export):
    assert message in fail(*command_for(export, FACTORED.data(8), 2), "--steps", 1, *flags)


def test_an_executable_refuses_a_checkpoint_of_other_options(export, tmp_path):
    trainer = trainer_of(mlp_with(Factored, damps=False))
    trainer.step(FACTORED.data(BATCH))
    trainer.save(tmp_path)
    message = fail(*command_for(export, FACTORED.data(8), 2), "--steps", 2, "--checkpoint-dir", tmp_path)
    assert "was compiled for damps=true, not false" in message


def keeping(key, shape_of):
    """Optimizers of one name, which differ in their state."""

    class Keeping(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p].setdefault(key, p.new_zeros(shape_of(p))).add_(1)
                p.sub_(p.grad, alpha=self.param_groups[0]["lr"])

    return Case(lambda: nn.Linear(7, 1, bias=False), points, squared_error, lambda model: Keeping(model.parameters()))


def test_a_checkpoint_with_other_state_is_refused_before_anything_changes(tmp_path):
    saved, batch = trainer_of(keeping("kept", torch.Tensor.size)), FACTORED.data(BATCH)
    saved.step(batch)
    saved.save(tmp_path)
    for case, message in (
        (keeping("other", torch.Tensor.size), "'kept' of 'weight' is no state of the optimizer"),
        (keeping("kept", lambda _: 3), r"'kept' of 'weight' is float32 \[1, 7\], but the optimizer's is float32 \[3\]"),
    ):
        trainer = trainer_of(case)
        for _ in range(2):
            trainer.step(batch)
        before = trainer.state_dict(), trainer.optimizer_state_dict()["state"]
        with pytest.raises(fsdpc.StateError, match=message):
            trainer.load(tmp_path)
        assert_identical((trainer.state_dict(), trainer.optimizer_state_dict()["state"]), before)


def switch_off_amsgrad(rank, size):
    case = mlp_with(torch.optim.Adam, amsgrad=True, eps=1e-4)
    built = case.build()
    trainer, _ = train(rank, case, dealt(case.data(size * BATCH), 1, size), lambda: built)
    before = trainer.optimizer_state_dict()["state"]
    built[1].param_groups[0]["amsgrad"] = False
    trainer.step(case.data(BATCH))
    after = trainer.optimizer_state_dict()["state"]
    assert all(state["max_exp_avg_sq"].any() for state in before.values())
    assert_identical(*({name: s["max_exp_avg_sq"] for name, s in states.items()} for states in (after, before)))


def test_state_that_only_an_earlier_program_declared_is_still_gathered():
    run_ranks(2, switch_off_amsgrad)


class Whitening(torch.optim.Optimizer):
    """Every second step factorises a matrix, which fails if `shift` leaves that indefinite."""

    def __init__(self, params, lr=0.05, shift=1.0):
        super().__init__(params, {"lr": lr, "shift": shift})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, inverse=p.new_zeros(len(p), len(p)))
                if state["step"] % 2 == 0:
                    gram = p.grad @ p.grad.t() + group["shift"] * torch.eye(len(p))
                    state["inverse"].copy_(torch.cholesky_inverse(torch.linalg.cholesky(gram)))
                state["step"] += 1
                p.sub_(state["inverse"] @ p.grad, alpha=group["lr"])


WHITENING = Case(
    lambda: nn.Sequential(nn.Linear(7, 5, bias=False), nn.Tanh(), nn.Linear(5, 1, bias=False)),
    points,
    squared_error,
    lambda model: Whitening(model.parameters()),
)


def replay_and_then_fail(rank, size):
    steps, built = dealt(WHITENING.data(8 * size * BATCH), 8, size), WHITENING.build()
    trainer, curve = train(rank, WHITENING, steps, lambda: built, stress=True)
    assert_same_curve(curve, oracle_on_ranks(WHITENING, *WHITENING.build(), steps))
    assert trainer.replayed_steps == 6
    built[1].param_groups[0]["shift"] = -1e6
    for _ in range(2):
        with pytest.raises(
            fsdpc.CommunicationError, match=r"step 9 failed inside the optimizer's update.*positive-def"
        ):
            trainer.step(steps[0][rank])


def test_both_paths_of_a_rule_are_replayed_and_its_failure_reaches_all_ranks():
    """The third rank is dealt no matrix, and so does not fail itself."""
    run_ranks(3, replay_and_then_fail)


class Cubing(torch.optim.Optimizer):
    """It needs whole matrices, and a maximum over all ranks' parts."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            scaled = p.grad / p.grad.abs().amax()
            p.sub_(scaled @ scaled.t() @ scaled, alpha=self.param_groups[0]["lr"])


MIXED = dataclasses.replace(
    WHITENING, make_optimizer=lambda model: [Factored(model[0].parameters()), Cubing(model[2].parameters())]
)


def train_past_a_bad_step(rank, size, place):
    steps, (model, optimizers) = dealt(MIXED.data(6 * size * BATCH), 6, size), MIXED.build()
    expected = oracle_on_ranks(MIXED, model, optimizers, steps[:3] + steps[4:])
    steps[3][-1][0]["x"][0] = math.nan
    trainer, curve = train(rank, MIXED, steps, skip_nonfinite=True, **place.options)
    assert_same_curve(curve[:3] + curve[4:], expected)
    assert trainer.replayed_steps == (4 if place.replays else 0)
    assert_same_weights(trainer.state_dict(), model.state_dict())
    torch.testing.assert_close(trainer.optimizer_state_dict()["state"], optimizer_state_of(model, optimizers[0]))


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.soak(but="stress|standin$")
def test_rules_that_communicate_are_replayed_and_skipped_on_a_device(name):
    PLACES[name].require(2)
    run_ranks(2, train_past_a_bad_step, PLACES[name], variables=PLACES[name].variables)
