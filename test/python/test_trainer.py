"""`fsdpc.Trainer` beyond the plain step."""

import ctypes
import itertools
import os
import resource
import signal

import psutil
import pytest
import torch
from torch import nn

import fsdpc
from models import (
    BATCH,
    CASES,
    VOCABULARY,
    assert_identical,
    assert_same_curve,
    assert_same_weights,
    numbers,
    oracle,
    oracle_step,
    rows,
)
from programs import succeed, torchrun
from ranks import join_process_group, run_ranks

LLAMA, MLP = CASES["llama"], CASES["mlp"]
# The sizes of each rank's micro-batches.
UNEVEN = [[2, 1, 2], [], [1]]


def start(case, **options):
    return fsdpc.Trainer(*case.build(), case.data(BATCH), case.loss_fn, bucket_bytes=0, **options)


def partly_labelled(case):
    data = case.data(18)
    if "labels" in data:
        data["labels"][torch.rand(data["labels"].shape) < 0.4] = -100
        data["labels"][2] = -100
    return data


def train_unevenly(rank, _size, name):
    data, trainer, results = partly_labelled(CASES[name]), start(CASES[name]), []
    for step in range(3):
        first = 6 * step + sum(map(sum, UNEVEN[:rank]))
        sizes = UNEVEN[rank]
        results.append(trainer.step([rows(data, first + sum(sizes[:n]), size) for n, size in enumerate(sizes)]))
    return list(map(numbers, results)), trainer.state_dict(), results[0].count.item()


@pytest.mark.parametrize("name", ["llama", "mlp"])
@pytest.mark.soak(but="mlp")
def test_the_mean_is_over_the_global_batch_however_it_is_spread(name):
    data = partly_labelled(CASES[name])
    curve, weights = oracle(CASES[name], data, 3, 6)
    actual = run_ranks(3, train_unevenly, name)[1]
    assert_same_curve(actual[0], curve)
    assert_same_weights(actual[1], weights)
    assert actual[2] == ((data["labels"][:6, 1:] != -100).sum() if name == "llama" else 6)


def test_sums_with_counts_and_metrics():
    def loss_fn(model, batch):
        errors = model(batch["x"]) - batch["y"]
        counted = batch["y"] > 0
        return {"loss": ((errors.square() * counted).sum(), counted.sum()), "bias": errors.mean()}

    (model, optimizer), (reference, _), data = MLP.build(), MLP.build(), MLP.data(7)
    result = fsdpc.Trainer(model, optimizer, rows(data, 0, 5), loss_fn).step([rows(data, 0, 5), rows(data, 5, 2)])
    expected = loss_fn(reference, data)
    torch.testing.assert_close(result.loss, expected["loss"][0] / expected["loss"][1])
    torch.testing.assert_close(result.metrics, {"bias": expected["bias"]})
    assert result.count == expected["loss"][1]


def test_reads_schedulers_and_modes_anew_in_every_step():
    def run(take_step):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=6)
        step, curve = take_step(model, optimizer), []
        for number in range(5):
            model[1].train(number not in (2, 3))
            curve.append(step(rows(data, 4 * number, 4)))
            scheduler.step()
        return curve, model[1].running_var

    def compiled(model, optimizer):
        trainer = fsdpc.Trainer(model, optimizer, rows(data, 0, 4), MLP.loss_fn)
        return lambda batch: numbers(trainer.step(batch))

    data = MLP.data(20)
    actual = run(compiled)
    expected = run(lambda model, optimizer: lambda batch: oracle_step(model, optimizer, MLP.loss(model, batch)))
    assert_same_curve(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1])


def test_the_models_own_parameters_give_an_error_and_not_stale_values(tmp_path):
    model, optimizer = LLAMA.build()
    shapes = [parameter.shape for parameter in model.parameters()]
    fsdpc.Trainer(model, optimizer, LLAMA.data(BATCH))
    assert [parameter.shape for parameter in model.parameters()] == shapes
    assert all(parameter.requires_grad for parameter in model.parameters())
    uses = [model.state_dict, lambda: model(**LLAMA.data(1)), lambda: model.lm_head.weight.data]
    for use in [*uses, lambda: model.save_pretrained(tmp_path)]:
        with pytest.raises(fsdpc.Error, match=r"trainer.state_dict\(\)"):
            use()
    with pytest.raises(fsdpc.CaptureError, match="already belongs to a Trainer"):
        fsdpc.Trainer(model, optimizer, LLAMA.data(BATCH))


def take_state_dicts(_rank, _size):
    model, optimizer = CASES["gpt2"].build()
    model.transformer.h.requires_grad_(False)
    trainer = fsdpc.Trainer(model, optimizer, CASES["gpt2"].data(BATCH))
    whole = trainer.state_dict()
    assert whole["lm_head.weight"] is whole["transformer.wte.weight"]
    return whole, trainer.state_dict(rank0_only=True), list(trainer.state_dict(trainable_only=True))


def test_state_dict_options():
    expected = CASES["gpt2"].build()[0].state_dict()
    first, second = run_ranks(2, take_state_dicts)
    assert_identical([first[0], second[0], first[1], second[1]], [expected, expected, expected, {}])
    assert second[2] == [key for key in expected if ".h." not in key]


def survive_bad_batches(rank, _size):
    trainer, batch = start(LLAMA), rows(LLAMA.data(2 * BATCH), rank * BATCH, BATCH)
    outside = batch["input_ids"].clone()
    outside[1, 4] = VOCABULARY
    bad = {
        "lacks the key 'labels'": {"input_ids": batch["input_ids"]},
        "'labels' is float32": {**batch, "labels": batch["labels"].float()},
        "dimension 0 must be from 1 to 2": LLAMA.data(3),
        r"'input_ids' holds 101 at \[1, 4\]": {**batch, "input_ids": outside},
    }
    for message, wrong in bad.items():
        with pytest.raises(fsdpc.StepError, match=f"rank 1: .*{message}"):
            trainer.step(wrong if rank == 1 else batch)
    with pytest.raises(fsdpc.StepError, match="'labels' is a tensor in one micro-batch of the step, and a list in"):
        trainer.step({**batch, "labels": [1]} if rank == 1 else batch)
    with pytest.raises(fsdpc.StepError, match="no rank has a batch"):
        trainer.step([])
    call, error = [(trainer.state_dict, fsdpc.StateError), (lambda: trainer.step(batch), fsdpc.StepError)][rank]
    with pytest.raises(error, match="rank 0 is in state_dict, but rank 1 is in step"):
        call()
    return [numbers(trainer.step(batch))], trainer.state_dict()


def test_a_bad_batch_on_one_rank_is_raised_on_all_and_changes_nothing():
    curve, weights = oracle(LLAMA, LLAMA.data(2 * BATCH), 1, 2 * BATCH)
    actual = run_ranks(2, survive_bad_batches)[0]
    assert_same_curve(actual[0], curve)
    assert_same_weights(actual[1], weights)


def survive_a_failing_operator(rank, _size):
    def loss_fn(model, batch):
        return model(batch["x"]).gather(0, batch["row"]).sum()

    batch = {"x": torch.ones(2, 7), "row": torch.tensor([[0], [1]])}
    trainer = fsdpc.Trainer(*MLP.build(), batch, loss_fn, bucket_bytes=0)
    before = trainer.state_dict()
    with pytest.raises(fsdpc.StepError, match=r"rank 1: test_trainer.py:\d+: aten.gather failed: index 6"):
        trainer.step([{**batch, "row": batch["row"] * (1 + 5 * rank)}, batch])
    assert_identical(trainer.state_dict(), before)
    return trainer.step(batch).loss.isfinite().item()


def test_an_operator_that_fails_on_one_rank_fails_the_step_on_all():
    assert run_ranks(2, survive_a_failing_operator) == [True, True]


def disagree(rank, _size):
    def loss_fn(model, batch):
        return model(batch["x"]).sum() * (sum(range(batch["y"].argmax())) if rank else 1)

    with pytest.raises(fsdpc.Error, match="as a plain number"):
        fsdpc.Trainer(*MLP.build(), MLP.data(BATCH), loss_fn)
    model, optimizer = MLP.build()
    trainer = fsdpc.Trainer(model, optimizer, MLP.data(BATCH), MLP.loss_fn)
    optimizer.param_groups[1]["lr"] = 0.5 + rank
    with pytest.raises(fsdpc.StepError, match=r"optimizer group 1 \(lr\): rank 0 has 0.5, and rank 1 has 1.5"):
        trainer.step(MLP.data(BATCH))
    optimizer.param_groups[1]["lr"] = 0.5
    model[0].bias.requires_grad_(rank == 0)
    with pytest.raises(fsdpc.StepError, match=r"the ranks disagree on whether '0.bias' is frozen"):
        trainer.step(MLP.data(BATCH))
    return True


def test_ranks_that_disagree_get_an_error_and_no_hang():
    assert run_ranks(2, disagree) == [True, True]


def lose_a_rank(rank, _size):
    trainer = start(MLP)
    trainer.step(MLP.data(BATCH))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(fsdpc.CommunicationError, match="rank 1 died"):
        trainer.step(MLP.data(BATCH))
    return True


def test_when_a_rank_dies_the_others_raise():
    assert run_ranks(3, lose_a_rank, dying={1: -signal.SIGKILL}) == [True, None, True]


def alternate_in_a_process_group(rank, size, store):
    for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"):
        del os.environ[name]
    join_process_group(rank, size, store)
    trainers, data = [start(MLP), start(MLP)], MLP.data(8)
    return [[numbers(trainer.step(rows(data, 4 * step + 2 * rank, 2))) for trainer in trainers] for step in range(2)]


def test_two_trainers_in_a_scripts_own_process_group(tmp_path):
    curve, _ = oracle(MLP, MLP.data(8), 2, 4)
    assert_same_curve(run_ranks(2, alternate_in_a_process_group, tmp_path / "store")[0], [[step] * 2 for step in curve])


@pytest.mark.soak
def test_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, fsdpc\n"
        "model = torch.nn.Linear(1, 1)\n"
        "trainer = fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), {'x': torch.ones(1, 1)},\n"
        "                        lambda model, batch: model(batch['x']).sum() * 0 + batch['x'].sum())\n"
        "loss = trainer.step({'x': torch.full((1, 1), 1.0 + trainer.rank)}).loss\n"
        "print(f'{trainer.world_size} ranks, loss {loss};', end='')\n"
    )
    assert succeed(*torchrun(2), tmp_path / "script.py").stdout == "2 ranks, loss 3.0;" * 2


def draw_dropout(_rank, _size):
    def loss_fn(model, batch):
        noise = {"dropout": model(batch["x"]).mean(), "aten": torch.rand_like(batch["x"]).mean()}
        return {
            "loss": noise["dropout"],
            **noise,
            **{f"{name} squared": (value.square(), 1) for name, value in noise.items()},
        }

    model = nn.Sequential(nn.PReLU(), nn.Dropout(0.5))
    batch = {"x": torch.linspace(0, 1, 30)[None]}
    trainer = fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), batch, loss_fn)
    return [trainer.step(batch).metrics for _ in range(2)]


def test_random_numbers_differ_between_ranks_and_steps():
    first, second = run_ranks(2, draw_dropout)[0]
    for name in ("dropout", "aten"):
        assert first[name] != second[name]
        variance_over_ranks = first[f"{name} squared"] - first[name] ** 2
        assert variance_over_ranks > 1e-6


def own_inherited_pages():
    """A forked rank takes a fault at its first write to each inherited page, which is no request for memory."""
    populate_write = 23
    for region in psutil.Process().memory_maps(grouped=False):
        if region.perms == "rw-p" and region.path in ("[anon]", "[heap]") and region.shared_dirty:
            start, end = (int(address, 16) for address in region.addr.split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), populate_write)


def count_page_faults(_rank, _size):
    own_inherited_pages()
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU()) for _ in range(4)))
    batch = {"x": torch.randn(256, 512)}
    trainer = fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), batch, lambda m, b: m(b["x"]).square().mean())
    faults = []
    for _ in range(25):
        trainer.step(batch)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    return sorted(after - before for before, after in itertools.pairwise(faults[4:]))


def test_a_steady_step_asks_the_system_for_no_memory():
    for faults in run_ranks(2, count_page_faults):
        # Most steps touch no new page. One activation alone is 128, so the rest is Python's own bookkeeping.
        assert faults[len(faults) // 2] == 0
        assert faults[-1] < 20


@pytest.mark.parametrize(
    "option",
    [{"precision": "fp8"}, {"max_grad_norm": 0}, {"micro_batches": 0}, {"strategy": "zero"}, {"shard_size": 1}],
)
def test_an_option_that_is_not_supported_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        start(MLP, **option)
