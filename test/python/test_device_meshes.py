"""Meshes give PyTorch's numbers on GPUs, on their stand-in, and on the CPU when it behaves as they do.

It needs no transformers.
"""

import pytest

from models import BATCH, dealt, oracle_on_ranks, rows
from places import PLACES
from ranks import run_ranks
from runs import assert_same_run, train
from scribe import SCRIBE, WITH_EXPERTS

STEPS = 6
JOBS = {
    "tensor": (SCRIBE, 2, {"tensor": 2}, ["--overlap-bytes=256"]),
    "heads": (SCRIBE, 2, {"context": 2}, ["--split-attention=heads"]),
    "keys": (SCRIBE, 3, {"context": 3}, ["--split-attention=keys"]),
    "expert": (WITH_EXPERTS, 3, {"expert": 3}, []),
    "pair": (WITH_EXPERTS, 4, {"tensor": 2, "expert": 2}, []),
}


def steps_of(case, size):
    steps = dealt(case.data(STEPS * size * BATCH), STEPS, size)
    steps[-1] = [*[[]] * (size - 1), [rows(steps[-1][0][0], 0, 1)]]
    return steps


def train_on(rank, size, name, place):
    case, _, mesh, flags = JOBS[name]
    trainer, curve = train(rank, case, steps_of(case, size), mesh=mesh, compiler_flags=flags, **place.options)
    return (curve, trainer.state_dict()), trainer.replayed_steps


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("where", PLACES)
@pytest.mark.soak(but="^cuda|^standin-(tensor|expert)")
def test_each_axis_matches_pytorch(where, name):
    place, (case, size, mesh, _) = PLACES[where], JOBS[name]
    place.require(size)
    model, optimizer = case.build()
    curve = oracle_on_ranks(case, model, optimizer, steps_of(case, size))
    run, replayed = run_ranks(size, train_on, name, place, variables=place.variables)[0]
    assert_same_run(run, curve, model)
    # The host reads how many rows each expert gets, which a graph cannot.
    assert (replayed > 0) == (place.replays and "expert" not in mesh)
