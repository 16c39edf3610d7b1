"""Measures `lora-1024` on a quantised base, beside the same on a plain one."""

from __future__ import annotations

import argparse
import statistics
import time

import torch
from torch import distributed

import fsdpc
from harness import describe_machine, on_ranks
from workloads import RANKS, WORKLOADS, with_lora

WORKLOAD = WORKLOADS["llama-1024"]
FORMATS = (None, "nf4", "int8")
WARM_UP_STEPS = 2


def start(rank: int, precision: str, form: str | None) -> fsdpc.Trainer:
    base = WORKLOAD.model().to(torch.bfloat16 if precision == "bf16" else torch.float32)
    model = with_lora(base)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)
    example = WORKLOAD.batch(0, rank)
    return fsdpc.Trainer(model, optimizer, example, precision=precision, max_grad_norm=1.0, quantize_frozen=form)


def layer_bytes(trainer: fsdpc.Trainer) -> int:
    """Of the segments with the base's linear layers, padding included. The ranks store them, and gather them so."""
    segments = trainer.plan().data["segments"]
    own = (each for each in segments if any("base_layer" in parameter["name"] for parameter in each["parameters"]))
    return int(sum(each["elements"] * each["element_bytes"] for each in own))


def measure_rank(rank: int, precision: str, steps: int) -> list[tuple[list[float], int]]:
    """The trainers take turns at each step, so that a slow spell of the machine falls on all."""
    trainers = [start(rank, precision, form) for form in FORMATS]
    seconds: list[list[float]] = [[] for _ in trainers]
    for step in range(WARM_UP_STEPS + steps):
        for trainer, own in zip(trainers, seconds, strict=True):
            distributed.barrier()
            begin = time.perf_counter()
            trainer.step(WORKLOAD.batch(step, rank))
            own.append(time.perf_counter() - begin)
    return [(own[WARM_UP_STEPS:], layer_bytes(trainer)) for trainer, own in zip(trainers, seconds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16", help="also the base's dtype")
    parser.add_argument("--steps", type=int, default=8, help="timed steps (default: 8)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    print(describe_machine())
    print("| Base | Step (s) | Step vs plain | Linear layers (MiB) | Bytes vs plain |\n|---|--:|--:|--:|--:|")
    results = [
        (statistics.median(own), size)
        for own, size in on_ranks(RANKS, measure_rank, options.precision, options.steps)[0]
    ]
    for form, (seconds, size) in zip(FORMATS, results, strict=True):
        sizes = f"{size / 2**20:.1f} | {size / results[0][1]:.3f}"
        print(f"| {form or options.precision} | {seconds:.3f} | {seconds / results[0][0]:.2f} | {sizes} |")


if __name__ == "__main__":
    main()
