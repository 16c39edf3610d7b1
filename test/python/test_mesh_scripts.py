"""A script's own loop gives single-process PyTorch's gradients under every mesh."""

import pytest
import torch

import fsdpc
from drop_in import counting, gradients_of, ids_of, run_in_group, shard_blocks, token_loss, weights_of
from models import VOCABULARY, assert_same_weights
from scribe import WITH_EXPERTS, name_of


def loss_of(model, step, rank):
    ids = ids_of(step, rank, length=9 + rank, samples=2, vocabulary=VOCABULARY)
    return token_loss(model(ids), ids)


def loop(model, ranks):
    """Two forwards are alive at once, and one of them has two backwards."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        optimizer.zero_grad()
        one, other = (sum(loss_of(model, 2 * step + n, rank) for rank in ranks) / len(ranks) for n in range(2))
        one.backward(retain_graph=True)
        (one + other).backward()
        optimizer.step()
    return gradients_of(model), weights_of(model)


def sharded_loop(rank, size, mesh):
    model = WITH_EXPERTS.build()[0]
    with counting() as counts:
        shard_blocks(fsdpc, model, model.stages, mesh=mesh)
        compiled = loop(model, [rank])
    assert (counts["forwards"], counts.warnings) == (4, [])
    model = shard_blocks(fsdpc, model := WITH_EXPERTS.build()[0], model.stages, mesh=mesh, compile=False)
    return compiled, loop(model, [rank])


def survive_a_bad_token(rank, size):
    model = shard_blocks(fsdpc, WITH_EXPERTS.build()[0], [], mesh={"expert": size})
    with pytest.raises((fsdpc.StepError, IndexError), match="index"):
        model(ids_of(0, rank) + VOCABULARY * (rank == 1))
    loss_of(model, 0, rank).backward()
    return gradients_of(model)


def test_a_rank_that_fails_still_serves_as_an_expert(tmp_path):
    model = WITH_EXPERTS.build()[0]
    (sum(loss_of(model, 0, rank) for rank in range(2)) / 2).backward()
    assert_same_weights(run_in_group(2, tmp_path, survive_a_bad_token)[0], gradients_of(model))


@pytest.mark.parametrize(
    ("size", "mesh"),
    [(2, {"tensor": 2}), (3, {"context": 3}), (3, {"expert": 3}), (4, {"tensor": 2, "expert": 2}), (4, {"context": 2})],
    ids=lambda each: name_of(each) if isinstance(each, dict) else None,
)
@pytest.mark.soak(but="^2")
def test_fully_shard_takes_the_axes(size, mesh, tmp_path):
    expected = loop(WITH_EXPERTS.build()[0], range(size))
    for run in run_in_group(size, tmp_path, sharded_loop, mesh)[-1]:
        for actual, wanted in zip(run, expected, strict=True):
            assert_same_weights(actual, wanted)
