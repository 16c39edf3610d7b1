"""Parameters and buffers of any shape, dtype and use."""

import copy

import pytest
import torch
from torch import nn

import fsdpc
from models import (
    BATCH,
    Case,
    adamw,
    assert_identical,
    dealt,
    global_batch_of,
    llama,
    numbers,
    oracle_on_ranks,
    points,
    squared_error,
    tokens,
)
from ranks import run_ranks
from runs import assert_same_run, distance, run_executable, train

STEPS = 5


class Oddities(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(0, 7))
        self.tiny = nn.Parameter(torch.tensor([0.1]))
        self.unused = nn.Parameter(torch.randn(3))
        self.wide = nn.Parameter(torch.randn(7, dtype=torch.float64))
        self.narrow = nn.Parameter(torch.randn(7).bfloat16(), requires_grad=False)
        self.order = nn.Parameter(torch.randperm(7), requires_grad=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int16))
        self.register_buffer("average", torch.zeros(7, dtype=torch.float64), persistent=False)
        self.register_buffer("half_scale", torch.full((7,), 0.5, dtype=torch.float16))
        self.register_buffer("mask", torch.arange(7) != 3, persistent=False)

    def forward(self, x):
        self.calls += 1
        self.average.lerp_(x.detach().double().mean(0), 0.5)
        x = self.shared(self.shared(x).tanh()) * self.scalar + self.tiny + (x @ self.empty.T).sum()
        return ((x + self.wide.sin() - self.average).float() + self.narrow * self.half_scale)[:, self.order] * self.mask


def oddities():
    shared = nn.Linear(7, 7)
    return nn.Sequential(Oddities(shared), Oddities(shared), nn.Linear(7, 1))


ODD = Case(oddities, points, squared_error, per_micro_batch=True)


def steps_of(case, size, count=STEPS):
    return dealt(case.data(count * size * BATCH), count, size)


def train_oddities(rank, size, options, folder):
    steps = steps_of(ODD, size)
    first, curve = train(rank, ODD, steps[:2], **options)
    first.save(folder)
    second, _ = train(rank, ODD, [], **options)
    second.load(folder)
    curve += [numbers(second.step(step[rank])) for step in steps[2:]]
    return curve, second.state_dict(), second.optimizer_state_dict()["state"]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("options", [{}, {"layout": "per_param"}, {"strategy": "no_shard"}], ids=str)
@pytest.mark.soak(but="{}-3|per_param'}-2")
def test_odd_parameters_match_pytorch_across_a_resume(size, options, tmp_path):
    model, optimizer = ODD.build()
    actual = run_ranks(size, train_oddities, options, tmp_path)[0]
    assert_same_run(actual, oracle_on_ranks(ODD, model, optimizer, steps_of(ODD, size)), model)
    assert actual[2]["0.wide"]["exp_avg"].dtype == torch.float64
    assert "0.unused" not in actual[2]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak(but="2")
def test_odd_parameters_in_an_executable(size, tmp_path):
    fsdpc.export(*ODD.build(), ODD.data(BATCH), tmp_path, ODD.loss_fn)
    model, optimizer = ODD.build()
    curve = oracle_on_ranks(ODD, model, optimizer, steps_of(ODD, size))
    assert_same_run(run_executable(tmp_path, ODD.data(STEPS * size * BATCH), size, STEPS), curve, model)
    mixed = run_executable(tmp_path, ODD.data(STEPS * size * BATCH), size, STEPS, compiler_flags=["--precision=bf16"])
    assert {key: tensor.dtype for key, tensor in mixed[1].items()}.items() <= {
        k: t.dtype for k, t in model.state_dict().items()
    }.items()


def test_bf16_leaves_exact_what_autocast_does():
    def loss_fn(model, batch):
        with torch.autocast("cpu", enabled=False):
            exact = model[0](batch["x"])
        return {"loss": exact.sum(), "rounded": model[1](batch["x"]).sum()}

    model, batch = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2)), {"x": torch.ones(1, 1)}
    for layer in model:
        nn.init.constant_(layer.weight, 1.003)
    result = fsdpc.Trainer(model, adamw(model), batch, loss_fn, precision="bf16").step(batch)
    assert (result.loss, result.metrics["rounded"]) == (torch.tensor(1.003), 1)


def test_complex_parameters_are_refused_by_name():
    model = nn.Linear(2, 2, dtype=torch.complex64)
    with pytest.raises(fsdpc.CaptureError, match=r"'weight' is torch\.complex64"):
        fsdpc.Trainer(model, adamw(model), {"x": torch.ones(1, 2)}, lambda m, b: m(b["x"] + 0j).abs().sum())


LLAMA = Case(lambda: llama(layers=2), tokens)
NARROW_STEPS = 8
UNFROZEN_AT = 3


def narrow_llama(dtype):
    """Its steps are far below what 16 bits resolve, and a block starts frozen."""
    model = LLAMA.build()[0].to(dtype)
    model.model.layers[1].requires_grad_(False)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-5, eps=1e-5)


def oracle_with_masters(dtype, size, compute_dtype):
    """Mixed precision by hand: float32 weights, of which a copy in `compute_dtype` gives the gradients."""
    master, optimizer = narrow_llama(dtype)
    worker = copy.deepcopy(master).to(compute_dtype)
    master.float()
    for number, step in enumerate(steps_of(LLAMA, size, NARROW_STEPS)):
        worker.requires_grad_(True).model.layers[1].requires_grad_(number >= UNFROZEN_AT)
        worker.load_state_dict(master.state_dict())
        worker.zero_grad()
        worker(**global_batch_of(step)).loss.backward()
        for wide, narrow in zip(master.parameters(), worker.parameters(), strict=True):
            wide.grad = None if narrow.grad is None else narrow.grad.float()
        optimizer.step()
    return master.state_dict()


def train_narrow(rank, size, dtype, options, folder):
    def start():
        model, optimizer = narrow_llama(dtype)
        return model, train(rank, LLAMA, [], lambda: (model, optimizer), **options)[0]

    def go_on(model, trainer):
        for step in steps_of(LLAMA, size, NARROW_STEPS)[trainer.completed_steps :]:
            model.model.layers[1].requires_grad_(trainer.completed_steps >= UNFROZEN_AT)
            trainer.step(step[rank])
            if trainer.completed_steps == 5:
                trainer.save(folder)
        states = trainer.optimizer_state_dict()["state"]
        return trainer.state_dict(), {name: state["master"] for name, state in states.items()}

    model, trainer = start()
    whole = go_on(model, trainer)
    trainer.load(folder)
    assert_identical(go_on(model, trainer), whole)
    return whole


@pytest.mark.parametrize(
    ("size", "dtype", "options"),
    [
        (2, torch.bfloat16, {"precision": "bf16"}),
        (3, torch.bfloat16, {"strategy": "shard_optimizer"}),
        (2, torch.float16, {}),
    ],
    ids=str,
)
@pytest.mark.soak(but="torch.float16")
def test_a_model_stored_in_16_bits_trains_through_float32_masters(size, dtype, options, tmp_path):
    weights, masters = run_ranks(size, train_narrow, dtype, options, tmp_path)[0]
    exact, mixed = (oracle_with_masters(dtype, size, each) for each in (torch.float32, dtype))
    assert_identical(weights, {name: master.to(dtype) for name, master in masters.items()})
    assert (
        distance(masters, exact)
        <= 2 * distance(mixed, exact)
        < 0.1 * distance(narrow_llama(dtype)[0].state_dict(), exact)
    )


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.soak
def test_an_executable_trains_a_model_stored_in_bf16(size, tmp_path):
    fsdpc.export(*narrow_llama(torch.bfloat16), LLAMA.data(BATCH), tmp_path, precision="bf16")
    data, unfreeze = LLAMA.data(NARROW_STEPS * size * BATCH), f"--unfreeze=*@{UNFROZEN_AT + 1}"
    weights = run_executable(tmp_path, data, size, NARROW_STEPS, compiler_flags=[unfreeze])[1]
    exact, mixed = (
        {k: t.bfloat16() for k, t in oracle_with_masters(torch.bfloat16, size, each).items()}
        for each in (torch.float32, torch.bfloat16)
    )
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}
    assert distance(weights, exact) <= 2 * distance(mixed, exact)
