"""Generated kernels, and the other optimisations, change no result beyond rounding."""

import copy
import math
import os
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fsdpc
from formulas import FORMULAS, whole_range
from models import (
    BATCH,
    CASES,
    VOCABULARY,
    Case,
    assert_same_curve,
    assert_same_weights,
    dealt,
    numbers,
    oracle_on_ranks,
)
from programs import BIN, succeed
from random_graphs import SAMPLES, VIEWS, batch_for, graphs, total
from ranks import run_ranks
from runs import assert_same_run, train

pytestmark = pytest.mark.filterwarnings("ignore:in step .* not finite")
SEEDS = range(int(os.environ.get("FSDPC_FUSION_SEEDS", "8")))


@pytest.fixture(autouse=True)
def _atens_own_kernels(monkeypatch):
    """Through oneDNN, the GELU of infinity is NaN."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def operators_in_a_step(trainer, batch):
    with trainer.profile() as profile:
        trainer.step(batch)
    return set(re.findall(r"%  (.*)", str(profile)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.soak(but="^[01]$")
def test_random_graphs_agree_with_aten(seed):
    model = graphs(seed)
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters(), lr=1), batch_for(model), total)
    for samples, is_special in ((SAMPLES, False), (2, True), (1, False)):
        batch = batch_for(model, samples, is_special)
        for each in (trainer, reference):
            each.load_state_dict(start)
        trainer.step(batch)
        reference.zero_grad()
        total(reference, batch).backward()
        torch.optim.SGD(reference.parameters(), lr=1).step()
        torch.testing.assert_close(trainer.state_dict(), reference.state_dict(), rtol=2e-5, atol=2e-5, equal_nan=True)
    assert any(name.startswith("fused_") for name in operators_in_a_step(trainer, batch))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_formula_holds_over_the_whole_range(dtype):
    x = whole_range(dtype)
    model = nn.Linear(1, 1)
    for name in FORMULAS:
        model.register_buffer(name, torch.empty_like(x))

    def loss_fn(model, batch):
        for name, formula in FORMULAS.items():
            model.get_buffer(name).copy_(-formula(batch["x"]))
        return model.weight.sum()

    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters()), {"x": x}, loss_fn)
    assert not {"aten.exp", "aten.tanh", "aten.silu", "aten.neg"} & operators_in_a_step(trainer, {"x": x})
    expected = {name: -formula(x) for name, formula in FORMULAS.items()}
    actual = {name: model.get_buffer(name) for name in FORMULAS}
    torch.testing.assert_close(
        actual, expected, rtol=8 * 2**-23 if dtype == torch.float32 else 2**-7, atol=1e-6, equal_nan=True
    )


def test_threads_share_a_kernel_by_rows_or_by_columns():
    x, model = torch.randn(1, 1303, 77), nn.Linear(1, 1)
    formulas = {"flat": lambda x: (x * 2).tanh(), "rows": lambda x: x.softmax(-1), "pieces": VIEWS["rotated"]}
    for name in formulas:
        model.register_buffer(name, torch.empty_like(x))

    def loss_fn(model, batch):
        for name, formula in formulas.items():
            model.get_buffer(name).copy_(formula(batch[name]))
        return model.weight.sum()

    batch = dict.fromkeys(formulas, x)
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters()), batch, loss_fn, threads=3)
    assert sum(name.startswith("fused_") for name in operators_in_a_step(trainer, batch)) == 3
    torch.testing.assert_close(dict(model.named_buffers()), {name: formula(x) for name, formula in formulas.items()})


OPTIMISATIONS = {
    "simplify-attention": None,
    "fuse-loss": "fsdpc.linear_cross_entropy",
    "fold-products": "fsdpc.add_product",
    "fuse-kernels": "fused_silu_mul",
    "update-early": "reduce-scatter and update",
}


def test_an_optimisation_can_be_left_out():
    case = CASES["llama"]
    steps, (model, optimizer) = dealt(case.data(3 * BATCH), 3, 1), case.build()
    curve = oracle_on_ranks(case, model, optimizer, steps)
    for left_out in ([], list(OPTIMISATIONS)[::2], list(OPTIMISATIONS)[1::2]):
        trainer, actual = train(0, case, steps, compiler_flags=[f"--disable={name}" for name in left_out])
        assert_same_run((actual, trainer.state_dict()), curve, model)
        operators = operators_in_a_step(trainer, steps[0][0])
        assert all((sign in operators) != (name in left_out) for name, sign in OPTIMISATIONS.items() if sign)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("lengths", [None, {"input_ids": (BATCH, 20)}], ids=["fixed", "varying"])
@pytest.mark.soak(but="varying-fp32")
def test_llamas_mask_and_groups_are_recovered_and_its_logits_never_stored(lengths, precision, tmp_path):
    case = CASES["llama"]
    model, optimizer = case.build()
    model.config.use_cache = False
    fsdpc.export(model, optimizer, case.data(BATCH), tmp_path, precision=precision, max_shapes=lengths)
    program = succeed(BIN / "fsdp-opt", tmp_path / "model.mlir", "--fsdp-pipeline").stdout
    calls = re.findall(r'"fsdpc\.attention(?:_backward)?".*', program)
    assert len(calls) == 6
    assert all(re.search(r"none, 0\.0, true.*\[s0, 4, .*\[s0, 2, ", call) for call in calls)
    assert "softmax" not in program


def long_batch(samples):
    labels = torch.randint(VOCABULARY * 100, (samples, 350))
    return {"x": torch.randn(samples, 350, 5), "labels": labels.masked_fill(torch.rand(labels.shape) < 0.3, -100)}


def scaled_loss(model, batch):
    loss = F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["labels"].flatten(), reduction="sum")
    return loss * 0.5, (batch["labels"] >= 0).sum()


def test_a_loss_of_several_chunks_with_a_bias_and_a_factor_matches_pytorch():
    case = Case(lambda: nn.Sequential(nn.Linear(5, 7), nn.Linear(7, VOCABULARY * 100)), long_batch, scaled_loss)
    batches = [case.data(BATCH), case.data(1)]
    (model, optimizer), curve = case.build(), []
    for batch in batches:
        counted = Case(None, None, lambda model, batch: torch.div(*scaled_loss(model, batch)))
        curve += oracle_on_ranks(counted, model, optimizer, [[[batch]]])
    trainer, actual = train(0, case, [[batch] for batch in batches])
    assert_same_run((actual, trainer.state_dict()), curve, model)
    assert "fsdpc.linear_cross_entropy" in operators_in_a_step(trainer, batches[0])


def test_a_fused_mean_over_no_labels_adds_nothing_to_the_gradient():
    def loss_fn(model, batch):
        hidden = model[0](batch["x"])
        return hidden.square().mean() + F.cross_entropy(model[1](hidden), batch["labels"])

    case = Case(lambda: nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 9)), None, loss_fn)
    batch, (model, optimizer) = {"x": torch.ones(3, 5), "labels": torch.full((3,), -100)}, case.build()
    oracle_on_ranks(case, model, optimizer, [[[batch]]])
    trainer = fsdpc.Trainer(*case.build(), batch, loss_fn)
    assert "fsdpc.linear_cross_entropy" in operators_in_a_step(trainer, batch)
    assert_same_weights(trainer.state_dict(), model.state_dict())


def test_a_table_follows_its_buffer_and_the_batchs_shape():
    class Waves(nn.Linear):
        def forward(self, x):
            return super().forward(x + (torch.arange(x.shape[0])[:, None] * self.rates).cos())

    model = Waves(3, 1)
    model.register_buffer("rates", torch.rand(3), persistent=False)
    reference, x = copy.deepcopy(model), torch.randn(5, 3)
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters(), lr=0), {"x": x}, lambda m, b: m(b["x"]).mean())
    for samples, factor in ((5, 1), (5, 3), (2, 1), (5, 1)):
        for each in (model, reference):
            each.rates.data.mul_(factor)
        assert_same_curve(trainer.step({"x": x[:samples]}).loss.item(), reference(x[:samples]).mean().item())


def fail_in_forward(rank, _size, stress):
    torch.manual_seed(0)
    model, good = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 4)), {"x": torch.ones(2, 3), "pick": torch.tensor([0, 3])}
    bad = {**good, "pick": torch.tensor([0, 3 + rank])}

    def loss_fn(model, batch):
        return (model(batch["x"]) * torch.arange(4.0).gather(0, batch["pick"] * 1)[:, None]).mean()

    trainer = fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), good, loss_fn, stress=stress, bucket_bytes=0)
    assert "reduce-scatter and update" in operators_in_a_step(trainer, good)
    for _ in range(4):
        before = trainer.state_dict(), trainer.optimizer_state_dict()["state"]
        with pytest.raises(fsdpc.StepError, match=r"rank 1: .*aten\.gather failed"):
            trainer.step(bad)
        torch.testing.assert_close(
            (trainer.state_dict(), trainer.optimizer_state_dict()["state"]), before, rtol=0, atol=0
        )
        assert math.isfinite(numbers(trainer.step(good))[1])
    return trainer.state_dict()


def test_a_failure_on_one_rank_stops_the_early_update_on_all():
    assert_same_weights(*(run_ranks(2, fail_in_forward, stress)[0] for stress in (False, True)))
