"""Architectures from transformers, timm and PEFT train as in PyTorch, with no code of their own in fsdpc."""

import itertools

import pytest
import torch

import fsdpc
from models import BATCH, dealt, oracle_on_ranks
from ranks import run_ranks
from runs import assert_same_run, distance, run_executable, train
from zoo import MAIN, OTHERS, ZOO

STEPS = 4
BF16_STEPS = 8


def steps_of(case, size, count=STEPS):
    return dealt(case.data(count * size * BATCH), count, size)


def oracle_of(case, size, count=STEPS, **options):
    model, optimizer = case.build()
    return oracle_on_ranks(case, model, optimizer, steps_of(case, size, count), **options), model


def train_model(rank, size, name):
    trainer, curve = train(rank, ZOO[name], steps_of(ZOO[name], size))
    return curve, trainer.state_dict()


@pytest.mark.parametrize(("name", "size"), list(zip(MAIN, itertools.cycle([3, 2]))))
def test_trainer_matches_pytorch(name, size):
    assert_same_run(run_ranks(size, train_model, name)[-1], *oracle_of(ZOO[name], size))


@pytest.mark.parametrize("name", OTHERS)
def test_further_architectures_match_pytorch(name, tmp_path):
    case = OTHERS[name]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn, precision="fp32")
    for size in (2, 3):
        assert_same_run(run_executable(tmp_path, case.data(STEPS * size * BATCH), size, STEPS), *oracle_of(case, size))


def assert_as_close_as_autocast(actual, case, size):
    (curve, model), (mixed_curve, mixed) = (oracle_of(case, size, BF16_STEPS, autocast=on) for on in (False, True))
    weights = actual[1]
    assert (
        0
        < distance(weights, model.state_dict())
        <= 2 * distance({k: mixed.state_dict()[k] for k in weights}, model.state_dict())
    )
    ours, theirs = ((torch.tensor(each) - torch.tensor(curve)).norm() for each in (actual[0], mixed_curve))
    assert ours <= 2 * theirs


@pytest.mark.parametrize("name", MAIN)
def test_executables_match_pytorch_in_both_precisions(name, tmp_path):
    case = MAIN[name]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn)
    for size in (2, 3):
        assert_same_run(run_executable(tmp_path, case.data(STEPS * size * BATCH), size, STEPS), *oracle_of(case, size))
        data = case.data(BF16_STEPS * size * BATCH)
        mixed = run_executable(tmp_path, data, size, BF16_STEPS, compiler_flags=["--precision=bf16"])
        assert_as_close_as_autocast(mixed, case, size)


def train_in_bf16(rank, size, name, options):
    trainer, curve = train(rank, ZOO[name], steps_of(ZOO[name], size, BF16_STEPS), precision="bf16", **options)
    states = trainer.optimizer_state_dict()["state"].values()
    stored = [*trainer.sharded_state_dict().values(), *(tensor for state in states for tensor in state.values())]
    assert {tensor.dtype for tensor in stored} == {torch.float32}
    return curve, trainer.state_dict()


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("llama", 2, {}),
        ("gpt2", 3, {"strategy": "shard_grad_op"}),
        ("vit", 3, {"strategy": "shard_optimizer"}),
        ("switch", 2, {"strategy": "no_shard"}),
    ],
)
def test_a_trainer_in_bf16_is_as_close_to_fp32_as_autocast(name, size, options):
    assert_as_close_as_autocast(run_ranks(size, train_in_bf16, name, options)[0], ZOO[name], size)
