"""What each optimisation is worth when it alone is left out."""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Sequence

from harness import describe_machine, memory_bytes, on_ranks
from learning import BF16, FP32, batch_numbers, check_learning
from systems import Step, with_fsdpc
from workloads import RANKS, WORKLOADS, Workload

OPTIMISATIONS = ("fuse-kernels", "fuse-loss", "fold-products", "simplify-attention", "keep-rounded", "update-early")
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
        step = with_fsdpc(workload, workload.model(), workload.batch(0, rank), compiler_flags=flags)
        losses[system] = warm_up(workload, rank, step)
        return step, memory_bytes("RssShmem") - before

    (whole, whole_bytes), results = start("fsdpc"), []
    for optimisation in OPTIMISATIONS:
        without, without_bytes = start(f"fsdpc without {optimisation}", f"--disable={optimisation}")
        results.append((race(workload, rank, [whole, without], steps)[1], without_bytes - whole_bytes))
        del without
    check_learning(losses, "fsdpc", BF16 if workload.bf16 else FP32)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["llama-256", "llama-1024-bf16", "gpt2-256"]
    )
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


if __name__ == "__main__":
    main()
