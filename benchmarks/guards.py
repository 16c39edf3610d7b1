"""What share of a step goes into checking that the model and its Python state are those that were traced."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

import fsdpc
from harness import describe_machine
from workloads import WORKLOADS

STEPS = 12


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    workload = WORKLOADS["llama-256"]
    model, batch = workload.model(), workload.batch(0, 0)
    trainer = fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), batch, threads=1)
    # Each check follows a step, and so finds the caches as cold as it does in training.
    pairs = [
        (seconds_of(lambda: trainer.step(batch)), seconds_of(trainer._programs.follow_model)) for _ in range(STEPS)
    ]
    step, check = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(describe_machine())
    print(f"llama-256, one thread: step {1e3 * step:.0f} ms, guards {1e3 * check:.1f} ms ({check / step:.2%})")


if __name__ == "__main__":
    main()
