"""Architectures from transformers, timm and PEFT train as in PyTorch, with no code of their own in fsdpc."""

import itertools

import pytest
import torch

import fsdpc
from bounds import bound_for_bf16
from models import BATCH, dealt, oracle_on_ranks
from ranks import run_ranks
from repeats import combinations
from runs import assert_same_run, run_executable, train
from zoo import MAIN, OTHERS, ZOO

STEPS = 4


def data_of(case, size):
    return case.data(STEPS * size * BATCH)


def steps_of(case, size):
    return dealt(data_of(case, size), STEPS, size)


def oracle_of(case, size):
    model, optimizer = case.build()
    return oracle_on_ranks(case, model, optimizer, steps_of(case, size)), model


def train_model(rank, size, name):
    trainer, curve = train(rank, ZOO[name], steps_of(ZOO[name], size))
    return curve, trainer.state_dict()


@pytest.mark.parametrize(("name", "size"), list(zip(MAIN, itertools.cycle([3, 2]))))
@pytest.mark.soak(but="bert|lora")
def test_trainer_matches_pytorch(name, size):
    assert_same_run(run_ranks(size, train_model, name)[-1], *oracle_of(ZOO[name], size))


def on_two_and_three_ranks(names):
    """The default suite gives each name one of the two sizes, and the long tests give it the other."""
    return combinations(names, [2, 3], quick=list(zip(names, itertools.cycle([2, 3]))))


@pytest.mark.parametrize(("name", "size"), on_two_and_three_ranks(OTHERS))
@pytest.mark.soak(but="mixer")
def test_further_architectures_match_pytorch(name, size, tmp_path):
    case = OTHERS[name]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn, precision="fp32")
    assert_same_run(run_executable(tmp_path, data_of(case, size), size, STEPS), *oracle_of(case, size))


def assert_as_close_as_autocast(run, case, size):
    bound = bound_for_bf16(case, steps_of(case, size))
    print(f"the weights are {bound.ratio(run[1]):.2f} times as far from fp32 as autocast's")
    bound.check(*run)


@pytest.mark.parametrize(("name", "size"), on_two_and_three_ranks(MAIN))
@pytest.mark.soak(but="switch")
def test_executables_match_pytorch_in_both_precisions(name, size, tmp_path):
    case, data = MAIN[name], data_of(MAIN[name], size)
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn)
    assert_same_run(run_executable(tmp_path, data, size, STEPS), *oracle_of(case, size))
    rounded = run_executable(tmp_path, data, size, STEPS, compiler_flags=["--precision=bf16"])
    assert_as_close_as_autocast(rounded, case, size)


def train_in_bf16(rank, size, name, options):
    trainer, curve = train(rank, ZOO[name], steps_of(ZOO[name], size), precision="bf16", **options)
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
@pytest.mark.soak(but="gpt2")
def test_a_trainer_in_bf16_is_as_close_to_fp32_as_autocast(name, size, options):
    assert_as_close_as_autocast(run_ranks(size, train_in_bf16, name, options)[0], ZOO[name], size)
