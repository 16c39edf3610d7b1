"""Batches whose shapes vary, dropout, and ranks that disagree."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import fsdpc
import zoo
from models import (
    BATCH,
    CASES,
    Case,
    assert_identical,
    assert_same_curve,
    assert_same_weights,
    dealt,
    gpt2,
    numbers,
    oracle_on_ranks,
    squared_error,
    tokens,
)
from ranks import run_ranks
from runs import assert_same_run, run_executable, train

MLP = CASES["mlp"]
MAX_SHAPE = 4, 17
# For each step and rank: the samples and the length of each micro-batch. A rank's first is its example.
SHAPES = [
    [[(3, 9)], [(2, 5), (1, 17)], [(4, 11)]],
    [[(4, 17), (1, 2)], [], [(2, 3)]],
    [[], [(2, 14)], []],
]
VARYING = {
    "llama": (zoo.padded, {"input_ids": MAX_SHAPE}),
    "gpt2": (zoo.padded, dict.fromkeys(("input_ids", "attention_mask", "labels"), MAX_SHAPE)),
    "roberta": (
        lambda n, length: {**zoo.padded(n, length), "labels": torch.randint(zoo.CLASSES, (n,))},
        {"input_ids": MAX_SHAPE},
    ),
    "t5": (lambda n, length: zoo.translated(n, length, 19 - length), {"input_ids": MAX_SHAPE, "labels": MAX_SHAPE}),
}


def ragged(name, size):
    torch.manual_seed(1)
    return [[[VARYING[name][0](*shape) for shape in shapes] for shapes in step[:size]] for step in SHAPES]


def train_ragged(rank, size, name, cache):
    os.environ["FSDPC_CACHE_DIR"] = str(cache)
    steps = ragged(name, size)
    trainer = fsdpc.Trainer(*zoo.ZOO[name].build(), steps[0][rank][0], max_shapes=VARYING[name][1], bucket_bytes=0)
    return [numbers(trainer.step(step[rank])) for step in steps], trainer.state_dict()


@pytest.mark.parametrize(("name", "size"), [("llama", 3), ("gpt2", 2), ("roberta", 3), ("t5", 2)])
@pytest.mark.soak
def test_shapes_differ_between_steps_and_ranks_in_one_program(name, size, tmp_path):
    model, optimizer = zoo.ZOO[name].build()
    curve = oracle_on_ranks(zoo.ZOO[name], model, optimizer, ragged(name, size))
    assert_same_run(run_ranks(size, train_ragged, name, tmp_path)[0], curve, model)
    assert len(list(Path(tmp_path).glob("*/program.so"))) == 1


def lengths_that_part(size):
    torch.manual_seed(1)
    return [[[zoo.translated(2, 8, 8 + step * rank)] for rank in range(size)] for step in range(3)]


def train_lengths_that_part(rank, size):
    steps = lengths_that_part(size)
    trainer = fsdpc.Trainer(
        *zoo.ZOO["bart"].build(), steps[0][rank][0], max_shapes={"input_ids": MAX_SHAPE, "labels": MAX_SHAPE}
    )
    return [numbers(trainer.step(step[rank])) for step in steps], trainer.state_dict()


@pytest.mark.soak
def test_lengths_that_were_equal_by_chance_may_part_later():
    model, optimizer = zoo.ZOO["bart"].build()
    curve = oracle_on_ranks(zoo.ZOO["bart"], model, optimizer, lengths_that_part(2))
    assert_same_run(run_ranks(2, train_lengths_that_part)[0], curve, model)


def test_a_key_that_has_a_varying_size_by_chance_stays_fixed():
    def loss_fn(model, batch):
        return (model(batch["x"]).mean(1) - batch["y"]).square().mean()

    model, batch = nn.Linear(3, 5), {"x": torch.ones(2, 5, 3), "y": torch.ones(2, 5)}
    expected = loss_fn(model, batch)
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters()), batch, loss_fn, max_shapes={"x": (2, 9, 3)})
    torch.testing.assert_close(trainer.step({**batch, "x": torch.ones(2, 8, 3)}).loss, expected)


def test_a_batch_whose_lengths_cannot_part_costs_no_shape_that_worked():
    def batch_of(x, y):
        return {"x": torch.ones(2, x, 1), "y": torch.ones(2, y, 1)}

    model = nn.Linear(1, 1)
    trainer = fsdpc.Trainer(
        model, torch.optim.SGD(model.parameters()), batch_of(16, 16), squared_error, max_shapes={"x": (2, 16, 1)}
    )
    with pytest.raises(fsdpc.StepError, match=r"'y' has the shape \[2, 7, 1\].*as in 'x'"):
        trainer.step(batch_of(8, 7))
    assert trainer.step(batch_of(8, 8)).loss.isfinite()


def test_keys_follow_the_bound_that_suits_them_and_keep_it_when_they_part():
    def loss_fn(model, batch):
        return (model.weight * batch["x"] * batch["mask"]).sum() + batch["y"].sum() + batch["z"].sum()

    for max_shapes in ({"x": (2, 32), "y": (2, 16)}, {"y": (2, 16), "x": (2, 32)}):
        model, example = nn.PReLU(init=1), {key: torch.ones(2, 6) for key in ("x", "y", "mask", "z")}
        trainer = fsdpc.Trainer(
            model, torch.optim.SGD(model.parameters(), lr=0), example, loss_fn, max_shapes=max_shapes
        )
        batch = {"x": torch.ones(2, 30), "mask": torch.ones(2, 30), "y": torch.ones(1, 3), "z": torch.ones(2, 9)}
        assert trainer.step(batch).loss == 60 + 3 + 18


def test_the_edge_of_a_branch_is_found_in_a_long_range():
    def loss_fn(model, batch):
        return model(batch["x"]).mean() + (100 if batch["x"].shape[1] > 1026 else 0)

    model = nn.PReLU()
    trainer = fsdpc.Trainer(
        model, torch.optim.SGD(model.parameters()), {"x": torch.ones(1, 2000)}, loss_fn, max_shapes={"x": (1, 40000)}
    )
    assert trainer.step({"x": torch.ones(1, 1027)}).loss == 101
    with pytest.raises(fsdpc.StepError, match="must be from 1027"):
        trainer.step({"x": torch.ones(1, 1026)})


def survive_bad_shapes(rank, size):
    case, good = zoo.ZOO["neox"], dealt(zoo.ZOO["neox"].data(size * BATCH), 1, size)
    trainer, _ = train(rank, case, [], max_shapes={"input_ids": MAX_SHAPE})
    bad = {
        "'input_ids' has the shape .2, 18.*from 1 to 17": zoo.padded(2, 18),
        "'input_ids' has the shape .5, 3.*from 1 to 4": zoo.padded(5, 3),
        "'labels' has the shape .2, 5.*must be 6": {**zoo.padded(2, 6), "labels": zoo.padded(2, 5)["labels"]},
        "lacks the key 'attention_mask'": tokens(2),
        "'labels' is int32": {**zoo.padded(2), "labels": zoo.padded(2)["labels"].int()},
    }
    for message, wrong in bad.items():
        for call in (trainer.step, trainer.evaluate):
            with pytest.raises(fsdpc.StepError, match=f"rank 1: .*{message}"):
                call([*good[0][rank], wrong] if rank == 1 else good[0][rank])
    return [numbers(trainer.step(good[0][rank]))], trainer.state_dict()


@pytest.mark.soak
def test_a_batch_that_does_not_fit_is_named_on_all_ranks_and_training_goes_on():
    case = zoo.ZOO["neox"]
    model, optimizer = case.build()
    curve = oracle_on_ranks(case, model, optimizer, dealt(case.data(2 * BATCH), 1, 2))
    assert_same_run(run_ranks(2, survive_bad_shapes)[0], curve, model)


def test_a_failed_step_leaves_the_buffers_too():
    def loss_fn(model, batch):
        return model(batch["x"]).gather(0, batch["row"]).sum()

    model, batch = nn.BatchNorm1d(1), {"x": torch.tensor([[1.0], [2]]), "row": torch.tensor([[0], [1]])}
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters()), batch, loss_fn)
    before = trainer.state_dict()
    with pytest.raises(fsdpc.StepError, match="index 7"):
        trainer.step([batch, {**batch, "row": batch["row"] * 7}])
    assert_identical(trainer.state_dict(), before)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak(but="2")
def test_an_executable_accumulates_over_counted_labels_at_any_length(size, tmp_path):
    case = zoo.ZOO["neox"]
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, max_shapes={"input_ids": (BATCH, 17)}, precision="fp32")
    torch.manual_seed(1)
    data, (model, optimizer) = zoo.padded(21, 16), case.build()
    curve = oracle_on_ranks(
        case, model, optimizer, [[[{k: t[7 * n :][:7] for k, t in data.items()}]] for n in range(3)]
    )
    assert_same_run(run_executable(tmp_path, data, size, 3, "--global-batch", 7), curve, model)


def with_dropout(checkpointing):
    """`checkpointing` is None for none, and otherwise says whether it is reentrant."""

    def make():
        model = gpt2(dropout=0.2, layers=1, use_cache=False)
        if checkpointing is not None:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
        return model

    return Case(make, tokens)


def train_with_dropout(rank, size, folder):
    steps = dealt(with_dropout(None).data(4 * size * BATCH), 4, size)
    plain, curve = train(rank, with_dropout(None), steps[:2], seed=3)
    plain.save(folder)
    curve += [numbers(plain.step(step[rank])) for step in steps[2:]]
    recomputing, other = train(rank, with_dropout(size == 2), steps, seed=3)
    assert_same_curve(other, curve)
    assert_same_weights(recomputing.state_dict(), plain.state_dict())

    resumed, _ = train(rank, with_dropout(None), [], seed=4)
    resumed.load(folder)
    assert [numbers(resumed.step(step[rank])) for step in steps[2:]] == curve[2:]
    return curve


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak
def test_dropout_is_the_same_with_checkpointing_after_a_resume_and_in_an_executable(size, tmp_path):
    curve = run_ranks(size, train_with_dropout, tmp_path / "run")[0]
    case = with_dropout(False)
    fsdpc.export(*case.build(), case.data(BATCH), tmp_path, precision="fp32")
    assert_same_curve(run_executable(tmp_path, case.data(4 * size * BATCH), size, 4, "--seed", 3)[0], curve)


def disagree_on_everything(rank, size):
    is_odd = rank == size - 1

    def refused(message, change=None, loss_fn=MLP.loss_fn, batch=None, **options):
        model, _ = MLP.build()
        if is_odd and change:
            change(model)
        optimizer = options.pop("optimizer", torch.optim.AdamW)(model.parameters())
        with pytest.raises(fsdpc.CaptureError, match=f"the ranks disagree on {message}"):
            fsdpc.Trainer(model, optimizer, batch or MLP.data(BATCH), loss_fn, **options)
        model.state_dict()

    refused(
        f"the option strategy: rank 0 has full_shard, and rank {size - 1} has no_shard",
        strategy="no_shard" if is_odd else "full_shard",
    )
    refused("the option precision", precision="bf16" if is_odd else "fp32")
    refused("the option max_grad_norm", max_grad_norm=1 + is_odd)
    refused("the option seed", seed=int(is_odd))
    refused(
        r"the parameter '5.weight': rank 0 has float32 \[1, 11\].*\[2, 11\]",
        lambda m: m.__setitem__(5, nn.Linear(11, 2)),
        lambda m, b: m(b["x"]).sum(),
    )
    refused("the parameter '6.weight': rank 0 has none", lambda m: m.append(nn.PReLU()))
    refused("whether '2.bias' is frozen", lambda m: m[2].bias.requires_grad_(False))
    refused("the optimizer group of '0.weight'.*adamw.*sgd", optimizer=torch.optim.SGD if is_odd else torch.optim.AdamW)
    refused(r"the model's code.*aten.tanh.*\(in 1\).*aten.relu", lambda m: m.__setitem__(1, nn.ReLU()))
    refused("the batch key 'z'", batch={**MLP.data(BATCH), "z": torch.ones(BATCH, 1 + is_odd)})

    trainer, _ = train(rank, MLP, [])
    with pytest.raises(fsdpc.StepError, match=f"rank 0 is in step, but rank {size - 1} is in evaluate"):
        (trainer.evaluate if is_odd else trainer.step)(MLP.data(BATCH))
    return trainer.step(MLP.data(BATCH)).loss.isfinite().item()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak(but="2")
def test_ranks_that_disagree_hear_of_the_difference(size):
    assert all(run_ranks(size, disagree_on_everything))
