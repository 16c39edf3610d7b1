"""Measures a step's time and memory beside those of another checkout, which has been built."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness import describe_machine, memory_bytes
from learning import BF16, batch_numbers, check_learning
from workloads import RANKS, WORKLOADS

WARM_UP_STEPS = 2


def adamw(model: nn.Module) -> list[torch.optim.Optimizer]:
    return [torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)]


def muon(model: nn.Module) -> list[torch.optim.Optimizer]:
    matrices = {p for name, p in model.named_parameters() if p.dim() == 2 and ".layers." in name}
    return [
        torch.optim.Muon([p for p in model.parameters() if p in matrices], lr=1e-3),
        torch.optim.AdamW([p for p in model.parameters() if p not in matrices], lr=1e-4),
    ]


@dataclass(frozen=True)
class Setup:
    workload: str
    options: dict[str, Any] = field(default_factory=dict)
    micro_batches: int = 1
    optimizers: Callable[[nn.Module], list[torch.optim.Optimizer]] = adamw


SETUPS = {
    **{name: Setup(name) for name in WORKLOADS},
    "llama-256-accumulated": Setup("llama-256", micro_batches=2),
    "llama-256-shard-optimizer": Setup("llama-256", {"strategy": "shard_optimizer"}),
    "llama-256-muon": Setup("llama-256", optimizers=muon),
}


def serve(pipe: Connection, checkout: Path, variables: dict[str, str], name: str) -> None:
    """One rank. It answers each batch's number with the step's seconds and loss, and its peak memory so far."""
    os.environ.update(variables)
    sys.path.insert(0, str(checkout / "python"))
    import fsdpc

    assert Path(fsdpc.__file__).is_relative_to(checkout), f"fsdpc comes from {fsdpc.__file__}, not from {checkout}"
    torch.set_num_threads(1)
    setup, rank, idle = SETUPS[name], int(variables["RANK"]), memory_bytes("VmRSS")
    workload = WORKLOADS[setup.workload]
    model = workload.model()
    options = workload.trainer_options() | setup.options
    trainer = fsdpc.Trainer(model, setup.optimizers(model), workload.batch(0, rank), **options)
    while (number := pipe.recv()) is not None:
        batches = [workload.batch(number, rank)] * setup.micro_batches
        start = time.perf_counter()
        loss = float(trainer.step(batches).loss)
        pipe.send((time.perf_counter() - start, loss, memory_bytes("VmHWM") - idle))


class Job:
    def __init__(self, checkout: Path, name: str) -> None:
        context = multiprocessing.get_context("spawn")
        job = {"WORLD_SIZE": str(RANKS), "MASTER_PORT": uuid.uuid4().hex, "OMP_NUM_THREADS": "1"}
        self._pipes, self._processes = [], []
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self.peak_bytes = 0
        for rank in range(RANKS):
            pipe, theirs = context.Pipe()
            process = context.Process(
                target=serve, args=(theirs, checkout, {**job, "RANK": str(rank)}, name), daemon=True
            )
            process.start()
            theirs.close()
            self._pipes.append(pipe)
            self._processes.append(process)

    def step(self, number: int) -> None:
        for pipe in self._pipes:
            pipe.send(number)
        seconds, losses, peaks = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        self.seconds.append(max(seconds))
        self.losses.append(losses[0])
        self.peak_bytes = max(peaks)

    def end(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)
        for process in self._processes:
            process.join()


def race(name: str, other: Path, steps: int) -> str:
    """The checkouts take turns at each step, because the machine's speed drifts, and swap their order each time."""
    ours, theirs = jobs = [Job(Path(__file__).resolve().parents[1], name), Job(other, name)]
    for turn, number in enumerate(batch_numbers(WARM_UP_STEPS + steps)):
        for job in jobs[:: 1 if turn % 2 else -1]:
            job.step(number)
    for job in jobs:
        job.end()
    check_learning({"this checkout": ours.losses, "the other": theirs.losses}, "the other", BF16)
    ratio = statistics.median(a / b for a, b in list(zip(ours.seconds, theirs.seconds, strict=True))[WARM_UP_STEPS:])
    seconds = statistics.median(ours.seconds[WARM_UP_STEPS:])
    memory = f"{ours.peak_bytes >> 20} | {ours.peak_bytes / theirs.peak_bytes:.3f}"
    return f"| `{name}` | {seconds:.3f} | {ratio:.3f} | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the other checkout")
    parser.add_argument("--workloads", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--steps", type=int, default=12, help="timed steps of each (default: 12)")
    options = parser.parse_args()
    if options.steps < 1 or not (options.checkout / "python" / "fsdpc").is_dir():
        parser.error("--steps must be at least 1, and the checkout one of fsdpc")
    print(describe_machine())
    print("| Workload | Step (s) | Time vs the other | Memory (MiB) | Memory vs the other |\n|---|--:|--:|--:|--:|")
    for name in options.workloads:
        print(race(name, options.checkout.resolve(), options.steps), flush=True)


if __name__ == "__main__":
    main()
