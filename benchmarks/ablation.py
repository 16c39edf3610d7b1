"""What each optimisation is worth when it alone is left out; and one rank of two threads beside torch.compile."""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Sequence

import torch

from harness import describe_machine, memory_bytes, on_ranks
from learning import FP32, batch_numbers, check_learning
from systems import Step, adamw, eager_step, with_fsdpc
from workloads import RANKS, WORKLOADS, Workload

OPTIMISATIONS = ("fuse-kernels", "fuse-loss", "fold-products", "simplify-attention", "hoist-tables", "update-early")
STRATEGIES = ("full_shard", "no_shard")
WARM_UP_STEPS = 2


def race(workload: Workload, rank: int, runners: Sequence[Step], steps: int) -> list[float]:
    """Each runner's time over the first one's. They take turns at each step, because the machine's speed drifts."""
    ratios = []
    for number in range(steps):
        seconds = []
        for step in runners:
            start = time.perf_counter()
            step(workload.batch(number, rank))
            seconds.append(time.perf_counter() - start)
        ratios.append([each / seconds[0] for each in seconds])
    return [statistics.median(column) for column in zip(*ratios, strict=True)]


def warm_up(workload: Workload, rank: int, step: Step) -> list[float]:
    """Returns the losses."""
    return [step(workload.batch(number, rank)) for number in batch_numbers(WARM_UP_STEPS)]


def leave_each_out(rank: int, name: str, steps: int) -> list[tuple[float, int]]:
    workload, losses = WORKLOADS[name], {}

    def start(system: str, *flags: str) -> tuple[Step, int]:
        gc.collect()
        before = memory_bytes("RssShmem")
        step = with_fsdpc(workload.model(), workload.batch(0, rank), compiler_flags=flags)
        losses[system] = warm_up(workload, rank, step)
        return step, memory_bytes("RssShmem") - before

    (whole, whole_bytes), results = start("fsdpc"), []
    for optimisation in OPTIMISATIONS:
        without, without_bytes = start(f"fsdpc without {optimisation}", f"--disable={optimisation}")
        results.append((race(workload, rank, [whole, without], steps)[1], without_bytes - whole_bytes))
        del without
    check_learning(losses, "fsdpc", FP32)
    return results


def race_on_two_threads(rank: int, name: str, steps: int) -> list[float]:
    """The times of the strategies, of torch.compile and of eager PyTorch, over the first one's."""
    torch.set_num_threads(2)
    workload = WORKLOADS[name]
    eager, compiled = workload.model(), workload.model()
    compiled.compile()
    example = workload.batch(0, rank)
    runners = {each: with_fsdpc(workload.model(), example, threads=2, strategy=each) for each in STRATEGIES}
    runners |= {"torch.compile": eager_step(compiled, adamw(compiled)), "eager": eager_step(eager, adamw(eager))}
    check_learning({system: warm_up(workload, rank, step) for system, step in runners.items()}, "eager", FP32)
    return race(workload, rank, list(runners.values()), steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each (default: 7)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    names, rule = options.workloads, "|---|" + "--:|--:|" * len(options.workloads)
    print(describe_machine())
    columns = [on_ranks(RANKS, leave_each_out, name, options.steps)[0] for name in names]
    print("| Without |", *(f"`{name}`: step | memory (MiB) |" for name in names), f"\n{rule}".rstrip())
    for optimisation, *cells in zip(OPTIMISATIONS, *columns, strict=True):
        print(
            f"| `{optimisation}` |",
            *(f"{ratio - 1:+.1%} | {round(size / 2**20):+} |" for ratio, size in cells),
            flush=True,
        )
    print("\n| One rank, two threads | Strategy | Speed vs `torch.compile` | Speed vs eager |\n|---|---|--:|--:|")
    for name in names:
        *ours, compiled, eager = on_ranks(1, race_on_two_threads, name, options.steps)[0]
        for strategy, own in zip(STRATEGIES, ours, strict=True):
            print(f"| `{name}` | `{strategy}` | {compiled / own:.2f} | {eager / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
