"""Measures a training step of fsdpc beside FSDP2 and DDP, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import distributed

from gemm_rate import gemm_rates
from harness import describe_machine, memory_bytes, on_ranks
from learning import BF16, FP32, batch_numbers, check_learning, mean_over_ranks
from systems import BF16_SYSTEMS, SYSTEMS, System
from workloads import RANKS, WORKLOADS

WARM_UP_STEPS = 2


@dataclass
class Measurement:
    seconds: list[float]
    peak_bytes: int
    losses: list[float]

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds)


def measure_rank(rank: int, workload_name: str, system: System, steps: int) -> Measurement:
    idle = memory_bytes("VmRSS")
    workload = WORKLOADS[workload_name]
    step = system(workload.model(), workload.batch(0, rank))
    seconds, losses = [], []
    for number in batch_numbers(WARM_UP_STEPS + steps):
        batch = workload.batch(number, rank)
        distributed.barrier()
        start = time.perf_counter()
        losses.append(step(batch))
        seconds.append(time.perf_counter() - start)
    return Measurement(seconds[WARM_UP_STEPS:], memory_bytes("VmHWM") - idle, losses)


def measure(
    workload: str, systems: Mapping[str, System], steps: int, rounds: int, bf16: bool
) -> dict[str, Measurement]:
    """The systems take turns, so that a slow spell of the machine does not fall on one alone."""
    results = {system: Measurement([], 0, []) for system in systems}
    for _ in range(rounds):
        for system, result in results.items():
            ranks = on_ranks(RANKS, measure_rank, workload, systems[system], steps)
            result.seconds += map(max, zip(*(rank.seconds for rank in ranks), strict=True))
            result.peak_bytes = max(result.peak_bytes, *(rank.peak_bytes for rank in ranks))
            result.losses = mean_over_ranks(rank.losses for rank in ranks)
            print(f"{workload} {system}: {result.step_seconds:.3f} s", file=sys.stderr)
        reference = next((system for system in systems if not system.startswith("fsdpc")), next(iter(systems)))
        tolerance = BF16 if bf16 else FP32
        check_learning({system: result.losses for system, result in results.items()}, reference, tolerance)
    return results


def table(results: dict[str, Measurement], floor_seconds: float) -> str:
    fsdp2 = [result for system, result in results.items() if system.startswith("fsdp2")]
    best_seconds = min((result.step_seconds for result in fsdp2), default=math.nan)
    min_bytes = min((result.peak_bytes for result in fsdp2), default=math.nan)
    ddp_seconds = results["ddp"].step_seconds if "ddp" in results else math.nan
    lines = [
        "| System | Step (s) | Speed vs best FSDP2 | Speed vs DDP | Floor / step | Memory (MiB) | Memory vs FSDP2 |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for system, result in results.items():
        seconds = result.step_seconds
        lines.append(
            f"| {system} | {seconds:.3f} | {best_seconds / seconds:.2f} | {ddp_seconds / seconds:.2f} "
            f"| {floor_seconds / seconds:.2f} | {result.peak_bytes >> 20} | {result.peak_bytes / min_bytes:.2f} |"
        )
    # A ratio to a system that did not run.
    return "\n".join(lines).replace("| nan ", "| - ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS | BF16_SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--bf16", dest="systems", action="store_const", const=list(BF16_SYSTEMS), help="race in bf16")
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each round (default: 4)")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each system gets (default: 2)")
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    options = parser.parse_args()
    if options.steps < 1 or options.rounds < 1:
        parser.error("--steps and --rounds must be at least 1")

    rates = on_ranks(1, gemm_rates)[0]
    print(describe_machine())
    print("GEMM on one thread:", ", ".join(f"{name} {rate / 1e9:.0f} GFLOP/s" for name, rate in rates.items()))
    systems = {name: (SYSTEMS | BF16_SYSTEMS)[name] for name in options.systems}
    bf16 = not BF16_SYSTEMS.keys().isdisjoint(systems)
    if bf16 and "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        print("This processor has no bf16 instructions. The floor is that of fp32.")
    everything = {}
    for workload in options.workloads:
        results = measure(workload, systems, options.steps, options.rounds, bf16)
        floor_seconds = WORKLOADS[workload].matmul_flops() / max(rates.values())
        print(f"\n`{workload}` (matmul floor {floor_seconds:.3f} s)\n\n{table(results, floor_seconds)}", flush=True)
        everything[workload] = {system: asdict(result) for system, result in results.items()}
    if options.json:
        options.json.write_text(json.dumps({"gemm_flops": rates, "workloads": everything}, indent=1))


if __name__ == "__main__":
    main()
