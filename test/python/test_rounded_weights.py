"""In both bf16 precisions the weights are stored rounded as well, and that copy is never stale."""

import gc

import pytest
import torch
from torch.nn import functional as F

import fsdpc
from models import BATCH, Case, Gated, adamw, assert_identical, clouds, dealt
from ranks import run_ranks
from repeats import combinations
from scenarios import muon

PLACEMENTS = {
    "one": (1, {}),
    "full_shard": (3, {}),
    "shard_optimizer": (2, {"strategy": "shard_optimizer"}),
    "no_shard": (2, {"strategy": "no_shard"}),
    "hybrid_shard": (4, {"strategy": "hybrid_shard", "shard_size": 2}),
}
OPTIMIZERS = {"early": (adamw, {}), "guarded": (adamw, {"skip_nonfinite": True}), "muon": (muon, {})}


def squared_error(model, batch):
    return F.mse_loss(model(batch["x"]).float(), batch["y"])


def start(make_optimizer=adamw, **options):
    case = Case(Gated, clouds, squared_error, make_optimizer)
    model, optimizer = case.build()
    return fsdpc.Trainer(model, optimizer, case.data(BATCH), case.loss_fn, bucket_bytes=0, **options), model, case


def change_weights_in_every_way(rank, size, folder, make_optimizer, options):
    """Returns each step's and evaluation's loss, and the last weights."""
    trainer, model, case = start(make_optimizer, stress=True, **options)
    batches, losses = (step[rank] for step in dealt(case.data(64 * size * BATCH), 64, size)), []

    def go_on(steps=1):
        losses.extend(trainer.step(next(batches)).loss.item() for _ in range(steps))

    go_on(4)
    assert trainer.replayed_steps == 2
    trainer.save(folder)
    trainer.load_state_dict({key: 0.9 * tensor for key, tensor in trainer.state_dict().items()})
    go_on()
    trainer.load(folder)
    losses.append(trainer.evaluate(next(batches)).loss.item())
    go_on()

    # Neither write changes a tensor's version, and only a view of the view is left.
    array = trainer.sharded_state_dict()["layers.0.weight"].numpy()
    for _ in range(2):
        go_on()
        array *= 1.25
    del array
    go_on(2)
    # Resident weights are written on all ranks alike, but a shard may be written by its rank alone.
    if rank == 0 or "strategy" in options:
        trainer.sharded_state_dict()["layers.2.weight"].data.add_(0.125)
    go_on()

    if options.get("skip_nonfinite"):
        (batch,) = next(batches)
        assert trainer.step({**batch, "y": batch["y"] * torch.inf}).skipped
    model.layers[0].requires_grad_(False)
    go_on(2)
    return losses, trainer.state_dict()


def with_and_without_copies(rank, size, folder, optimizer, options):
    make_optimizer, guard = OPTIMIZERS[optimizer]
    return [
        change_weights_in_every_way(rank, size, folder / name, make_optimizer, {**options, **guard, **flags})
        for name, flags in (("with", {}), ("without", {"compiler_flags": ["--disable=keep-rounded"]}))
    ]


QUICK = [("bf16-params", "one", "early"), ("bf16", "full_shard", "muon"), ("bf16-params", "shard_optimizer", "guarded")]


@pytest.mark.parametrize(
    ("precision", "placement", "optimizer"), combinations(["bf16", "bf16-params"], PLACEMENTS, OPTIMIZERS, quick=QUICK)
)
def test_a_run_has_the_bits_of_one_that_rounds_at_each_use(precision, placement, optimizer, tmp_path):
    size, options = PLACEMENTS[placement]
    for kept, fresh in run_ranks(
        size, with_and_without_copies, tmp_path, optimizer, {**options, "precision": precision}
    ):
        assert kept[0] == fresh[0]
        assert_identical(kept[1], fresh[1])


def test_a_lone_rank_gathers_nothing_and_rounds_only_while_views_are_alive():
    gc.disable()
    try:
        trainer, _, case = start(precision="bf16-params")

        def rounds():
            with trainer.profile() as profile:
                trainer.step(case.data(BATCH))
            return "rounding the weights" in str(profile)

        assert [rounds(), rounds()] == [True, False]
        trainer.state_dict()
        assert not rounds()
        views = trainer.sharded_state_dict()
        gathers = trainer.counters()["all_gather"]
        assert [rounds(), rounds()] == [True, True]
        del views
        assert [rounds(), rounds()] == [True, False]
        assert trainer.counters()["all_gather"] == gathers
    finally:
        gc.enable()
    parts = trainer.plan().data["memory"]["parts"]
    assert parts["gathered weights"] == 0
    assert parts["weights"] / 2 <= parts["rounded weights"] < parts["weights"]
