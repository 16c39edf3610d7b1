"""Optimizers, clipping, schedules, and steps that are not finite."""

import dataclasses
import math

import pytest
import torch
import transformers
from torch import nn, optim

import fsdpc
from bounds import bound_for_muon
from models import (
    BATCH,
    CASES,
    Case,
    Gated,
    assert_identical,
    assert_same_curve,
    assert_same_weights,
    clouds,
    dealt,
    numbers,
    oracle_on_ranks,
    points,
    squared_error,
)
from programs import BIN, fail, read_curve, read_metrics, run, succeed
from ranks import run_ranks
from repeats import combinations
from runs import assert_same_run, command_for, run_executable, train

MLP = CASES["mlp"]
GATED = Case(Gated, clouds, squared_error)
STEPS = 6


def split(model):
    return [p for p in model.parameters() if p.dim() == 2], [p for p in model.parameters() if p.dim() != 2]


NEWEST_ADJUSTMENT = "spectral_unclamped" if torch.__version__ >= "2.14" else "match_rms_adamw"


def muon(model, **options):
    matrices, others = split(model)
    groups = [{"params": matrices[:1], "adjust_lr_fn": "match_rms_adamw", "nesterov": False}, {"params": matrices[1:]}]
    return [optim.Muon(groups, lr=0.02, **options), optim.AdamW(others, eps=1e-5)]


def grouped(kind, second, **options):
    return lambda model: [kind([{"params": split(model)[0]}, {"params": split(model)[1], **second}], **options)]


OPTIMIZERS = {
    "adam": grouped(
        optim.Adam, {"decoupled_weight_decay": True, "betas": (0.5, 0.7)}, lr=0.01, weight_decay=0.3, eps=1e-5
    ),
    "sgd": grouped(optim.SGD, {"weight_decay": 0.2}, lr=0.03),
    "momentum": grouped(optim.SGD, {"dampening": 0.4}, lr=0.03, momentum=0.9, weight_decay=0.1),
    "nesterov": grouped(optim.SGD, {"momentum": 0.5}, lr=0.03, momentum=0.9, nesterov=True, foreach=True),
    "muon": muon,
    "muon_tuned": lambda model: muon(
        model, ns_steps=3, ns_coefficients=(2, -1.5, 0.5), momentum=0.8, adjust_lr_fn=NEWEST_ADJUSTMENT
    ),
}
SHARDINGS = [
    (2, {}),
    (3, {"layout": "per_param"}),
    (3, {"strategy": "shard_optimizer"}),
    (2, {"strategy": "no_shard"}),
    (4, {"strategy": "hybrid_shard", "shard_size": 2}),
]


def builder(name):
    return dataclasses.replace(MLP, make_optimizer=OPTIMIZERS[name]).build


def case_for(name):
    return dataclasses.replace(GATED if name.startswith("muon") else MLP, make_optimizer=OPTIMIZERS[name])


def steps_for(size, count=STEPS, case=MLP):
    return dealt(case.data(count * size * BATCH), count, size)


def states_of(model, optimizers):
    return {name: each.state[p] for name, p in model.named_parameters() for each in optimizers if each.state.get(p)}


def train_with_optimizer(rank, size, options, name, norm):
    case = case_for(name)
    trainer, curve = train(rank, case, steps_for(size, case=case), max_grad_norm=norm, **options)
    return curve, trainer.state_dict(), trainer.optimizer_state_dict()["state"]


def assert_matches_oracle(actual, name, size, norm):
    """Returns PyTorch's optimizer state."""
    case = case_for(name)
    (model, optimizers), steps = case.build(), steps_for(size, case=case)
    curve = oracle_on_ranks(case, model, optimizers, steps, norm)
    assert max(norm for _, norm in curve) > 0.7
    if name.startswith("muon"):
        bound_for_muon(case, steps, norm).check(*actual[:2])
    else:
        assert_same_run(actual, curve, model)
    return states_of(model, optimizers)


# Every optimizer runs with and without clipping. Muon has collectives of its own, and so meets every sharding.
QUICK = [
    *((*SHARDINGS[number % 2], name, None) for number, name in enumerate(OPTIMIZERS)),
    *((*SHARDINGS[number % 4], name, 0.7) for number, name in enumerate(OPTIMIZERS)),
    (*SHARDINGS[2], "muon", None),
    (*SHARDINGS[3], "muon", None),
    (*SHARDINGS[4], "muon", 0.7),
]


@pytest.mark.parametrize(
    ("size", "options", "name", "norm"), combinations(SHARDINGS, OPTIMIZERS, [None, 0.7], quick=QUICK), ids=str
)
@pytest.mark.soak(but="0.7|{}-muon")
def test_each_optimizer_matches_pytorch_with_and_without_clipping(size, options, name, norm):
    results = run_ranks(size, train_with_optimizer, options, name, norm)
    states = assert_matches_oracle(results[0], name, size, norm)
    torch.testing.assert_close(results[0][2], states, rtol=1e-4, atol=2**-12 if name.startswith("muon") else 1e-5)
    assert_identical(results[-1], results[0])


def test_muons_first_step_is_pytorchs():
    model, optimizers = builder("muon")()
    curve = oracle_on_ranks(MLP, model, optimizers, steps_for(1, 1))
    trainer, actual = train(0, MLP, steps_for(1, 1), builder("muon"))
    assert_same_run((actual, trainer.state_dict()), curve, model)


@pytest.mark.parametrize("name", ["adam", "nesterov", "muon"])
@pytest.mark.soak(but="nesterov")
def test_executables_take_each_optimizer(name, tmp_path):
    case = case_for(name)
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn, max_grad_norm=0.7, precision="fp32")
    for size, flags, norm in ((2, (), 0.7), (3, ("--max-grad-norm", 0), None), (3, ("--max-grad-norm", 0.2), 0.2)):
        actual = run_executable(tmp_path, case.data(STEPS * size * BATCH), size, STEPS, *flags)
        assert_matches_oracle(actual, name, size, norm)


def stop_and_resume(rank, size, name, folder):
    steps = steps_for(size)
    whole, curve = train(rank, MLP, steps, builder(name))
    first, _ = train(rank, MLP, steps[:3], builder(name))
    first.save(folder)
    for through_checkpoint in (True, False):
        second, _ = train(rank, MLP, [], builder(name), layout="per_param")
        if through_checkpoint:
            second.load(folder)
        else:
            second.load_state_dict(first.state_dict())
            second.load_optimizer_state_dict(first.optimizer_state_dict())
        assert_same_curve([numbers(second.step(step[rank])) for step in steps[3:]], curve[3:])
        assert_same_weights(second.state_dict(), whole.state_dict())
    other, _ = train(rank, MLP, [], builder("adam"))
    with pytest.raises(fsdpc.StateError, match="optimizer"):
        other.load(folder)
    with pytest.raises(fsdpc.StateError, match="group"):
        other.load_optimizer_state_dict(first.optimizer_state_dict())


@pytest.mark.parametrize("name", ["sgd", "momentum", "muon"])
@pytest.mark.soak(but="muon")
def test_each_optimizers_state_survives_checkpoints_and_state_dicts(name, tmp_path):
    run_ranks(2, stop_and_resume, name, tmp_path)
    assert ("muon" if name == "muon" else "sgd") + " group" in succeed(BIN / "fsdp-ckpt", "inspect", tmp_path).stdout


def test_momentum_starts_when_it_is_turned_on_and_is_taken_over_from_the_optimizer():
    steps = steps_for(1)
    (model, [optimizer]), (reference, [plain]) = builder("momentum")(), builder("momentum")()
    for each, its_model in ((optimizer, model), (plain, reference)):
        each.param_groups[1]["momentum"] = 0
        oracle_on_ranks(MLP, its_model, each, steps[:2])
    trainer = fsdpc.Trainer(model, optimizer, MLP.data(BATCH), MLP.loss_fn)
    for number, step in enumerate(steps[2:]):
        optimizer.param_groups[1]["momentum"] = plain.param_groups[1]["momentum"] = 0.8 * (number > 0)
        assert_same_curve([numbers(trainer.step(step[0]))], oracle_on_ranks(MLP, reference, plain, [step]))
    assert_same_weights(trainer.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (optim.LBFGS, "LBFGS needs a closure"),
        (optim.SparseAdam, "SparseAdam.*only the weights of an nn.Embedding"),
        (lambda p: optim.SGD(p, differentiable=True), "differentiable"),
        (lambda p: "adamw", "must be a torch.optim.Optimizer"),
    ],
)
def test_an_optimizer_that_cannot_take_such_a_step_is_refused_by_the_cause(make, cause):
    model = MLP.build()[0]
    with pytest.raises(fsdpc.CaptureError, match=cause):
        fsdpc.Trainer(model, make(model.parameters()), MLP.data(BATCH), MLP.loss_fn)


SCHEDULES = {
    "--warmup-steps 2": lambda o: transformers.get_constant_schedule_with_warmup(o, 2),
    "--schedule linear": lambda o: transformers.get_linear_schedule_with_warmup(o, 0, STEPS),
    "--schedule cosine --warmup-steps 2": lambda o: transformers.get_cosine_schedule_with_warmup(o, 2, STEPS),
    "--schedule cosine --schedule-steps 9 --min-lr-ratio 0.3": lambda o: transformers.get_scheduler(
        "cosine_with_min_lr", o, 0, 9, {"min_lr_rate": 0.3}
    ),
}


@pytest.mark.parametrize(
    ("flags", "size"), combinations(SCHEDULES, [2, 3], quick=list(zip(SCHEDULES, [2, 3, 2, 3], strict=True)))
)
def test_schedules_are_those_of_transformers(flags, size, exported):
    model, optimizer = MLP.build()
    scheduler, curve, rates = SCHEDULES[flags](optimizer), [], []
    for step in steps_for(size):
        rates.append(optimizer.param_groups[0]["lr"])
        curve += oracle_on_ranks(MLP, model, optimizer, [step])
        scheduler.step()
    folder = exported("mlp")
    assert_same_run(run_executable(folder, MLP.data(STEPS * size * BATCH), size, STEPS, *flags.split()), curve, model)
    assert [record["lr"] for record in read_metrics(folder / "metrics")] == pytest.approx(rates)


def test_a_resumed_executable_keeps_its_schedule_and_clipping(exported, tmp_path):
    data, folder = MLP.data(STEPS * 2 * BATCH), exported("mlp")
    recipe = "--schedule", "cosine", "--warmup-steps", 2, "--schedule-steps", STEPS, "--max-grad-norm", 0.5
    curve, weights = run_executable(folder, data, 2, STEPS, *recipe)
    run_executable(folder, data, 2, 3, *recipe, "--checkpoint-dir", tmp_path)
    assert_identical(run_executable(folder, data, 2, STEPS, "--checkpoint-dir", tmp_path), (curve[3:], weights))
    command = command_for(folder, data, 2)
    assert "no such setting" in fail(*command, "--steps", 1, "--momentum", 0.5)
    assert "need --schedule" in fail(*command, "--steps", 1, "--min-lr-ratio", 0.5)


# With the default eps, the variance of two samples would magnify rounding a thousandfold.
NORMED = Case(
    lambda: nn.Sequential(nn.Linear(7, 5, bias=False), nn.BatchNorm1d(5, eps=0.1), nn.Linear(5, 1)),
    points,
    squared_error,
    per_micro_batch=True,
)
BAD_STEP = 2


def poisoned(size, value=math.nan):
    """The last rank's batch of one step is not finite."""
    data = NORMED.data(STEPS * size * BATCH)
    data["x"][(BAD_STEP + 1) * size * BATCH - 1, 0] = value
    return data


def normed_with(optimizer):
    def build():
        model = NORMED.build()[0]
        return model, OPTIMIZERS[optimizer](model)

    return build


def skip_one_step(rank, size, optimizer, value, options):
    steps = dealt(poisoned(size, value), STEPS, size)
    clean, _ = train(rank, NORMED, steps[:BAD_STEP] + steps[BAD_STEP + 1 :], normed_with(optimizer), **options)
    trainer, _ = train(rank, NORMED, [], normed_with(optimizer), skip_nonfinite=True, **options)
    results = [trainer.step(step[rank]) for step in steps]
    assert [result.skipped.item() for result in results] == [step == BAD_STEP for step in range(STEPS)]
    assert not results[BAD_STEP].grad_norm.isfinite()
    assert_identical(trainer.sharded_state_dict(), clean.sharded_state_dict())
    assert_identical(trainer.optimizer_state_dict()["state"], clean.optimizer_state_dict()["state"])
    with pytest.warns(RuntimeWarning, match="not finite"):
        assert not clean.step(steps[BAD_STEP][rank]).skipped


@pytest.mark.parametrize(
    ("size", "optimizer", "value", "options"),
    [
        (2, "adam", math.nan, {}),
        (3, "muon", math.inf, {"max_grad_norm": 1.0}),
        (3, "momentum", math.nan, {"strategy": "no_shard"}),
    ],
)
@pytest.mark.soak(but="adam|muon")
def test_a_skipped_step_changes_nothing_on_any_rank(size, optimizer, value, options):
    run_ranks(size, skip_one_step, optimizer, value, options)


def take_an_infinite_loss(rank, _size):
    def loss_fn(model, batch):
        return model(batch["x"]).mean() + batch["y"].sum()

    batch = {"x": torch.ones(1, 7), "y": torch.tensor([math.inf if rank else 0.0])}
    skipping, plain = (fsdpc.Trainer(*builder("muon")(), batch, loss_fn, skip_nonfinite=on) for on in (True, False))
    result = skipping.step(batch)
    assert (result.skipped, result.loss) == (True, math.inf)
    assert_identical(skipping.state_dict(), plain.state_dict())
    with pytest.warns(RuntimeWarning, match="the loss is not finite"):
        assert plain.step(batch).grad_norm == result.grad_norm


def test_a_loss_that_is_not_finite_counts_though_its_gradient_is():
    run_ranks(2, take_an_infinite_loss)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak(but="2")
def test_an_executable_skips_or_stops_at_a_step_that_is_not_finite(size, tmp_path):
    fsdpc.export(*NORMED.build(), NORMED.data(BATCH), tmp_path, NORMED.loss_fn, precision="fp32")
    data, folder = poisoned(size), tmp_path / "run"
    saving = (
        "--checkpoint-dir",
        folder,
        "--checkpoint-every",
        1,
        "--checkpoint-keep",
        1,
        "--save-weights",
        tmp_path / "out",
    )
    command = *command_for(tmp_path, data, size), *saving, "--steps", STEPS, "--metrics", tmp_path / "metrics"
    assert f"the gradient of step {BAD_STEP + 1} is not finite" in fail(*command)
    assert [path.name for path in folder.iterdir()] == [f"step-{BAD_STEP:08}"]
    assert not (tmp_path / "out").exists()
    assert read_curve(tmp_path / "metrics")[BAD_STEP:] == [(None, None)]

    actual = run_executable(tmp_path, data, size, STEPS, "--checkpoint-dir", folder, "--skip-nonfinite")
    assert [record.get("skipped") for record in read_metrics(tmp_path / "metrics")] == [True, None, None, None]
    steps, (model, optimizer) = dealt(data, STEPS, size), NORMED.build()
    curve = oracle_on_ranks(NORMED, model, optimizer, steps[:BAD_STEP] + steps[BAD_STEP + 1 :])
    assert_same_run((actual[0][1:], actual[1]), curve[BAD_STEP:], model)


def test_weights_that_overflow_never_replace_a_good_checkpoint(exported, tmp_path):
    command = (
        *command_for(exported("mlp"), MLP.data(8), 2),
        "--checkpoint-dir",
        tmp_path / "run",
        "--checkpoint-keep",
        1,
    )
    succeed(*command, "--steps", 1)
    result = run(*command, "--steps", 2, "--lr", 1e39, "--save-weights", tmp_path / "out")
    assert result.returncode == 1
    assert "is not finite after step 2" in result.stderr
    assert [path.name for path in tmp_path.rglob("step-*")] == ["step-00000001"]
    assert not (tmp_path / "out").exists()
