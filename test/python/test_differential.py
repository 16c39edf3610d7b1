"""Random models, sharding, budgets, freezing and resumes, beside PyTorch. A failure names its seed."""

import shutil

import pytest

from random_runs import RandomRun
from ranks import run_ranks
from runs import assert_same_run

LONG, IN_A_SOAK_TEST = 2000, 50
# A trainer traces anew on every rank, which takes several times as long as all the rest of a run.
QUICK = [(range(LONG, LONG + 32, 4), 0.15)]
SOAK = [(range(first, first + IN_A_SOAK_TEST), 0.03) for first in range(0, LONG, IN_A_SOAK_TEST)]


def train_leg(rank, _size, drawing, leg):
    return RandomRun(*drawing).train_in_python(leg, rank)


def check(*drawing):
    run, curve = RandomRun(*drawing), []
    for leg in run.legs:
        part, weights = (
            run_ranks(leg.ranks, train_leg, drawing, leg)[-1] if leg.is_trainer else run.train_as_executable(leg)
        )
        curve += part
    assert_same_run((curve, weights), *run.expected())
    shutil.rmtree(run.folder)


@pytest.mark.parametrize(
    ("seeds", "trainer_share"), [*QUICK, *(pytest.param(*each, marks=pytest.mark.soak) for each in SOAK)], ids=str
)
def test_random_runs_match_pytorch(seeds, trainer_share, tmp_path):
    failures = []
    for seed in seeds:
        try:
            check(seed, tmp_path, trainer_share)
        except Exception as error:
            failures.append(f"{RandomRun(seed, tmp_path, trainer_share)}\n{error!r}")
    assert not failures, "\n\n".join(failures)
