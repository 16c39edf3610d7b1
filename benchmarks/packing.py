"""Measures attention over a packed row beside the same documents run one by one."""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch

import fsdpc
from harness import describe_machine, on_ranks
from systems import Batch, adamw
from workloads import MAX_DOCUMENT, WORKLOADS

WORKLOAD = WORKLOADS["packed-2048"]
WARM_UP_STEPS = 1
PACKED, ONE_BY_ONE = "Packed", "One by one"


def documents_of(row: Batch) -> list[Batch]:
    starts = (row["position_ids"][0] == 0).nonzero().flatten().tolist()
    return [{"input_ids": ids, "labels": ids} for ids in row["input_ids"].tensor_split(starts[1:], dim=1)]


def profile_step(trainer: fsdpc.Trainer, batches: list[Batch]) -> tuple[float, float]:
    """A step's loss, and the seconds that it spends in attention and its backward."""
    with trainer.profile() as profile:
        loss = float(trainer.step(batches).loss)
    with tempfile.TemporaryDirectory() as folder:
        profile.save_trace(trace := Path(folder) / "trace.json")
        events = json.loads(trace.read_text())["traceEvents"]
    return loss, sum(event["dur"] for event in events if event["name"].startswith("fsdpc.attention")) / 1e6


def measure(rank: int, steps: int) -> dict[str, list[float]]:
    """The trainers take turns at each step, so that a slow spell of the machine does not fall on one alone."""
    example, models = WORKLOAD.batch(0, rank), [WORKLOAD.model() for _ in range(2)]
    lengths = {"input_ids": (1, MAX_DOCUMENT)}
    trainers = {
        PACKED: fsdpc.Trainer(models[0], adamw(models[0]), example),
        ONE_BY_ONE: fsdpc.Trainer(models[1], adamw(models[1]), documents_of(example)[0], max_shapes=lengths),
    }
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for step in range(WARM_UP_STEPS + steps):
        row, losses = WORKLOAD.batch(step, rank), {}
        for name, trainer in trainers.items():
            losses[name], spent = profile_step(trainer, documents_of(row) if name == ONE_BY_ONE else [row])
            seconds[name].append(spent)
        torch.testing.assert_close(losses, dict.fromkeys(losses, losses[ONE_BY_ONE]), rtol=2e-5, atol=0)
    return {name: each[WARM_UP_STEPS:] for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7, help="timed steps, each on another row (default: 7)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    print(describe_machine())
    seconds = on_ranks(1, measure, options.steps)[0]
    print("\n| Documents | Attention in a step (s) | Time vs one by one |\n|---|--:|--:|")
    for name, spent in seconds.items():
        ratio = statistics.median(own / alone for own, alone in zip(spent, seconds[ONE_BY_ONE], strict=True))
        print(f"| {name} | {statistics.median(spent):.3f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
