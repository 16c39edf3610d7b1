"""On a device that is not the host, an executable reports one step behind. Only the timing may show it."""

import pytest
import torch
from torch.nn import functional as F

import fsdpc
from models import BATCH, Case, mlp, points, rows
from programs import read_metrics, run
from runs import command_for

RANKS, STEPS = 2, 8
TIMES = ("step_seconds", "tokens_per_second", "peak_bytes", "replayed")


def picked_points(samples):
    return {**points(samples), "pick": torch.zeros(samples, 1, dtype=torch.int64)}


def picked_error(model, batch):
    return F.mse_loss(model(batch["x"]).gather(1, batch["pick"]), batch["y"])


CASE = Case(mlp, picked_points, picked_error)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("late")
    fsdpc.export(*CASE.build(), rows(CASE.data(BATCH), 0, BATCH), folder, CASE.loss_fn, precision="fp32")
    return folder


@pytest.mark.parametrize(
    ("infinite_step", "failing_step", "flags", "status", "reported", "saved"),
    [
        (None, None, (), 0, 8, [3, 6, 8]),
        (4, None, (), 1, 4, [3]),
        (4, None, ("--skip-nonfinite",), 0, 8, [3, 6, 8]),
        (None, 5, (), 1, 4, [3]),
        (4, 5, (), 1, 4, [3]),
    ],
)
def test_outputs_are_those_of_a_run_that_waits_for_each_step(
    exported, tmp_path, infinite_step, failing_step, flags, status, reported, saved
):
    data = CASE.data(STEPS * RANKS * BATCH)
    for key, step, value in (("y", infinite_step, torch.inf), ("pick", failing_step, 9)):
        if step:
            data[key][(step - 1) * RANKS * BATCH] = value
    outcomes = []
    for folder, device in ((tmp_path / "host", ()), (tmp_path / "behind", ("--stress",))):
        result = run(
            *command_for(exported, data, RANKS),
            *("--steps", STEPS, "--metrics", folder.with_suffix(".jsonl"), *flags, *device),
            *("--checkpoint-dir", folder, "--checkpoint-every", 3, "--checkpoint-keep", 9),
            *("--validation-data", exported / "data", "--validation-samples", 4, "--validate-every", 7),
        )
        records = read_metrics(folder.with_suffix(".jsonl"))
        assert (result.returncode, len(records)) == (status, reported), result.stderr
        assert sorted(int(each.name.removeprefix("step-")) for each in folder.glob("step-*")) == saved
        assert all(record["step_seconds"] > 0 for record in records)
        outcomes.append(([{k: v for k, v in each.items() if k not in TIMES} for each in records], result.stderr))
    assert outcomes[0] == outcomes[1]
