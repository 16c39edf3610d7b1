"""Architectures from transformers, timm and PEFT train as in PyTorch, with no code of their own in fsdpc."""

import itertools

import pytest
import torch

import fsdpc
from models import BATCH, dealt, numbers, oracle_on_ranks
from ranks import run_ranks
from runs import assert_same_run, distance, run_executable, train
from zoo import MAIN, OTHERS, ZOO

STEPS = 4
# One rounding can turn an Adam step around, or send a token to another expert, in PyTorch as here. So a
# single run's distance from fp32 is largely luck, and bf16 is judged by the median over draws of the data.
DRAWS = 5


def data_of(case, size, draw=0):
    torch.manual_seed(1 + draw)
    return case.make_data(STEPS * size * BATCH)


def steps_of(case, size, draw=0):
    return dealt(data_of(case, size, draw), STEPS, size)


def oracle_of(case, size, draw=0, **options):
    model, optimizer = case.build()
    return oracle_on_ranks(case, model, optimizer, steps_of(case, size, draw), **options), model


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
        assert_same_run(run_executable(tmp_path, data_of(case, size), size, STEPS), *oracle_of(case, size))


def assert_as_close_as_autocast(runs, case):
    """`runs` has the ranks, the curve and the weights of each draw."""
    ratios = []
    for draw, (size, curve, weights) in enumerate(runs):
        (exact_curve, exact), (mixed_curve, mixed) = (oracle_of(case, size, draw, autocast=on) for on in (False, True))
        ours, theirs = (
            distance({k: each[k] for k in weights}, exact.state_dict()) for each in (weights, mixed.state_dict())
        )
        curves = [(torch.tensor(each) - torch.tensor(exact_curve))[:, 0].norm() for each in (curve, mixed_curve)]
        ratios.append((ours / theirs, curves[0] / curves[1]))
    medians = torch.tensor(ratios).median(0).values
    print(f"distance from fp32 over autocast's: {medians[0]:.2f} in the weights, {medians[1]:.2f} in the losses")
    assert medians.min() > 0.1, "this is not bf16"
    assert medians.max() <= 2


@pytest.mark.parametrize("name", MAIN)
def test_executables_match_pytorch_in_both_precisions(name, tmp_path):
    case = MAIN[name]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, case.loss_fn)
    for size in (2, 3):
        assert_same_run(run_executable(tmp_path, data_of(case, size), size, STEPS), *oracle_of(case, size))

    runs = [
        (size, *run_executable(tmp_path, data_of(case, size, draw), size, STEPS, compiler_flags=["--precision=bf16"]))
        for draw, size in zip(range(DRAWS), itertools.cycle([2, 3]))
    ]
    assert_as_close_as_autocast(runs, case)


def train_in_bf16(rank, size, name, options):
    trainer, _ = train(rank, ZOO[name], [], precision="bf16", **options)
    start, runs = (trainer.state_dict(), trainer.optimizer_state_dict()), []
    for draw in range(DRAWS):
        trainer.load_state_dict(start[0])
        trainer.load_optimizer_state_dict(start[1])
        runs.append(
            (
                size,
                [numbers(trainer.step(step[rank])) for step in steps_of(ZOO[name], size, draw)],
                trainer.state_dict(),
            )
        )
    states = trainer.optimizer_state_dict()["state"].values()
    stored = [*trainer.sharded_state_dict().values(), *(tensor for state in states for tensor in state.values())]
    assert {tensor.dtype for tensor in stored} == {torch.float32}
    return runs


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
    assert_as_close_as_autocast(run_ranks(size, train_in_bf16, name, options)[0], ZOO[name])
