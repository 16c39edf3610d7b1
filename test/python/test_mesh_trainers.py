"""A trainer with a mesh keeps all that it can do without one."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fsdpc
from bounds import bound_for_muon
from meshes import MODELS
from models import (
    BATCH,
    LENGTH,
    VOCABULARY,
    Case,
    Gated,
    assert_identical,
    assert_same_curve,
    assert_same_optimizer_state,
    assert_same_weights,
    clouds,
    dealt,
    llama,
    numbers,
    optimizer_state_of,
    oracle_on_ranks,
    rows,
    squared_error,
)
from ranks import run_ranks
from runs import assert_same_run, train
from scribe import SCRIBE, WITH_EXPERTS, name_of, scribe
from zoo import ZOO, padded

TENSOR, CONTEXT, EXPERT = {"tensor": 2}, {"context": 2}, {"expert": 2}


def uneven_steps(size):
    """The ranks have other numbers of micro-batches, of other sizes and lengths. Some have none."""
    torch.manual_seed(1)
    shapes = [[[(2, 13), (1, 4)], [], [(1, 2)], [(2, 7)]], [[], [], [], [(1, 9)]], [[(2, 11)]] * 4]
    return [[[padded(*shape) for shape in own] for own in step[-size:]] for step in shapes]


def live(rank, size, mesh, folder):
    case, steps = MODELS["llama"], uneven_steps(size)
    options = {"max_grad_norm": 0.5, "max_shapes": dict.fromkeys(steps[-1][0][0], (BATCH, LENGTH)), "mesh": mesh}
    model, optimizer = case.build()
    trainer = fsdpc.Trainer(model, optimizer, case.data(BATCH), **options)
    assert trainer.mesh == {"tensor": 1, "context": 1, "expert": 1} | mesh
    curve = [numbers(trainer.step(step[rank])) for step in steps]
    assert trainer.counters()["shuffle"] > 0
    trainer.save(folder)
    result = {"run": (curve, trainer.state_dict()), "state": trainer.optimizer_state_dict()["state"]}
    result["evaluation"] = trainer.evaluate(steps[0][rank]).loss.item()
    own = {"input_ids": steps[-1][rank][0]["input_ids"][: 1 + rank % 2]}
    result["logits"] = trainer.predict(own, lambda model, batch: model(**batch).logits)
    with trainer.gathered():
        assert_identical(model.state_dict(), result["run"][1])
    trainer.load_state_dict(case.build()[0].state_dict())
    assert_identical(trainer.state_dict(), case.build()[0].state_dict())
    trainer.load(folder)
    assert_identical(trainer.state_dict(), result["run"][1])
    return result


@pytest.mark.parametrize(
    ("size", "mesh"), [(4, TENSOR), (3, {"context": 3}), (4, TENSOR | CONTEXT), (4, CONTEXT)], ids=str
)
@pytest.mark.soak(but="3")
def test_uneven_batches_clipping_evaluation_prediction_and_state(size, mesh, tmp_path):
    case, steps = MODELS["llama"], uneven_steps(size)
    model, optimizer = case.build()
    curve = oracle_on_ranks(case, model, optimizer, steps, max_grad_norm=0.5)
    results = run_ranks(size, live, mesh, tmp_path)
    assert_same_run(results[-1]["run"], curve, model)
    assert_same_optimizer_state(results[0]["state"], optimizer_state_of(model, optimizer))
    for rank, result in enumerate(results):
        expected = model(steps[-1][rank][0]["input_ids"][: 1 + rank % 2]).logits
        torch.testing.assert_close(result["logits"], expected)
    assert_same_curve(results[0]["evaluation"], oracle_on_ranks(case, model, optimizer, steps[:1])[0][0])


def packed(samples):
    ids = torch.randint(VOCABULARY, (samples, 2 * LENGTH))
    lengths = [[3, 14, 9], [26], [1, 1, 20, 4]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in lengths[row % 3]]) for row in range(samples)])
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def with_optimizer(case, make):
    return dataclasses.replace(case, make_optimizer=lambda model: make(model.parameters()))


def partly_frozen():
    model = WITH_EXPERTS.make_model()
    for frozen in (model.lexicon, model.stages[0].mixer.widen, model.stages[1].mixer.first):
        frozen.requires_grad_(False)
    return model


ON_DISK = {"*": {"weights": "disk", "gradients": "disk", "optimizer": "disk", "activations": "disk"}}
JOBS = {
    "packed documents": (Case(lambda: llama(layers=1, use_cache=False), packed), {}),
    "lora": (ZOO["lora"], {}),
    "frozen": (dataclasses.replace(WITH_EXPERTS, make_model=partly_frozen), {}),
    "adafactor": (with_optimizer(WITH_EXPERTS, lambda given: torch.optim.Adafactor(given, eps=(1e-5, 1e-3))), {}),
    "offloading": (WITH_EXPERTS, {"pins": ON_DISK}),
    "batch norm": (ZOO["resnet"], {}),
}


def train_job(rank, size, name, mesh, folder):
    case, options = JOBS[name]
    options = options | {"offload_to": folder} if "pins" in options else options
    trainer, curve = train(rank, case, dealt(case.data(3 * size * BATCH), 3, size), mesh=mesh, **options)
    return curve, trainer.state_dict()


@pytest.mark.parametrize("mesh", [TENSOR, CONTEXT, EXPERT], ids=name_of)
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.soak(but="packed documents-context|adafactor-tensor")
def test_further_jobs_match_pytorch(name, mesh, tmp_path):
    case, size = JOBS[name][0], 2 if mesh is CONTEXT else 4
    model, optimizer = case.build()
    curve = oracle_on_ranks(case, model, optimizer, dealt(case.data(3 * size * BATCH), 3, size))
    assert_same_run(run_ranks(size, train_job, name, mesh, tmp_path)[0], curve, model)


def muon(model):
    matrices, others = ([p for p in model.parameters() if (p.dim() == 2) == is_matrix] for is_matrix in (True, False))
    return [torch.optim.Muon(matrices, lr=1e-2), torch.optim.AdamW(others, lr=1e-3, eps=1e-5)]


WITH_MUON = Case(Gated, clouds, squared_error, muon)


def train_with_muon(rank, size):
    trainer, curve = train(rank, WITH_MUON, dealt(WITH_MUON.data(3 * size * BATCH), 3, size), mesh=TENSOR)
    return curve, trainer.state_dict()


@pytest.mark.soak
def test_muon_gathers_its_matrices_from_slabs():
    bound_for_muon(WITH_MUON, dealt(WITH_MUON.data(3 * 4 * BATCH), 3, 4)).check(*run_ranks(4, train_with_muon)[0])


def train_quantised(rank, size):
    case, runs = ZOO["lora"], []
    for mesh in (None, TENSOR):
        trainer, curve = train(
            rank, case, dealt(case.data(3 * size * BATCH), 3, size), mesh=mesh, quantize_frozen="nf4"
        )
        runs.append((curve, trainer.state_dict()))
    return runs


@pytest.mark.soak
def test_a_quantised_base_trains_as_without_a_mesh():
    plain, split = run_ranks(2, train_quantised)[0]
    assert_same_curve(split[0], plain[0])
    assert_same_weights(split[1], plain[1])


def slopes_under_dropout(rank, size, mesh):
    """With the rate 0, each trial repeats the first step's masks. Returns the loss's slope, and the gradient's norm."""
    case = with_optimizer(scribe(stages=1, dropout=0.3), lambda given: torch.optim.SGD(given, lr=1e-2))
    model, optimizer = case.build()
    batch, before = rows(case.data(size * BATCH), rank * BATCH, BATCH), case.build()[0].state_dict()
    trainer = fsdpc.Trainer(model, optimizer, batch, case.loss_fn, mesh=mesh)
    loss, norm = numbers(trainer.step(batch))
    after = trainer.state_dict()
    model, optimizer = case.build()
    model.load_state_dict({key: 2 * tensor - after[key] for key, tensor in before.items()})
    uphill = fsdpc.Trainer(model, optimizer, batch, case.loss_fn, mesh=mesh).step(batch).loss.item()
    return (uphill - loss) / 1e-2, norm**2, loss


@pytest.mark.parametrize("mesh", [TENSOR, CONTEXT], ids=name_of)
@pytest.mark.soak(but="tensor")
def test_backward_and_all_ranks_use_the_masks_of_forward(mesh):
    slope, squares, loss = run_ranks(2, slopes_under_dropout, mesh)[0]
    assert slope == pytest.approx(squares, rel=0.02)
    plain = scribe(stages=1)
    assert not math.isclose(loss, plain.loss(plain.build()[0], plain.data(2 * BATCH)).item(), rel_tol=1e-4)


class Masks(nn.Module):
    """The gradient of `seen` is dropout's mask."""

    def __init__(self):
        super().__init__()
        self.seen = nn.Parameter(torch.zeros(8, 64))

    def forward(self, x):
        return F.dropout(x + self.seen, 0.5).sum() / 2


def draw_masks(rank, size, mesh):
    model, batch = Masks(), {"x": torch.zeros(1, 8, 64)}
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer = fsdpc.Trainer(model, optimizer, batch, lambda model, batch: (model(batch["x"]), 1), mesh=mesh)
    trainer.step([batch] * (rank == 0))
    assert trainer.counters()["shuffle"] > 0 or mesh is CONTEXT
    return -trainer.state_dict()["seen"]


@pytest.mark.parametrize("mesh", [TENSOR, CONTEXT], ids=name_of)
@pytest.mark.soak(but="context")
def test_the_parts_of_a_tensor_get_masks_of_their_own(mesh):
    masks = run_ranks(2, draw_masks, mesh)[0]
    assert set(masks.flatten().tolist()) == {0, 1}
    assert len(masks.unique(dim=0)) == len(masks)


def survive_a_bad_token(rank, size, mesh):
    batch = rows(WITH_EXPERTS.data(size * BATCH), rank * BATCH, BATCH)
    trainer = fsdpc.Trainer(*WITH_EXPERTS.build(), batch, WITH_EXPERTS.loss_fn, mesh=mesh)
    for key in batch:
        with pytest.raises(fsdpc.StepError, match="outside the model's vocabulary"):
            trainer.step({**batch, key: batch[key] + VOCABULARY * (rank == 1)})
    return [numbers(trainer.step(batch))], trainer.state_dict()


@pytest.mark.parametrize(("size", "mesh"), [(2, TENSOR), (2, EXPERT), (4, CONTEXT | EXPERT)], ids=str)
@pytest.mark.soak(but="^2.*tensor")
def test_a_bad_token_on_one_rank_fails_the_step_on_all_and_changes_nothing(size, mesh):
    model, optimizer = WITH_EXPERTS.build()
    curve = oracle_on_ranks(WITH_EXPERTS, model, optimizer, dealt(WITH_EXPERTS.data(size * BATCH), 1, size))
    assert_same_run(run_ranks(size, survive_a_bad_token, mesh)[0], curve, model)


@pytest.mark.parametrize(
    ("mesh", "error", "message"),
    [
        ({"tensor": 2}, ValueError, "has 2 ranks, which does not divide 1"),
        ({"data": 1}, ValueError, "has the axes tensor, context, expert, and not 'data'"),
        ({"context": 0}, ValueError, "whole number of ranks from 1"),
        ("tensor=1", TypeError, "must be 'auto', or map axes"),
    ],
)
def test_a_wrong_mesh_is_refused(mesh, error, message):
    with pytest.raises(error, match=message):
        fsdpc.Trainer(*SCRIBE.build(), SCRIBE.data(BATCH), SCRIBE.loss_fn, mesh=mesh)
