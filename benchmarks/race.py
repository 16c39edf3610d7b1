"""Has systems take turns at each step of a workload, because a machine's speed drifts."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from torch import distributed

from gemm_rate import gemm_rates
from harness import Job, memory_bytes
from learning import BF16, FP32, batch_numbers, check_learning
from systems import Step, System
from workloads import RANKS, Workload

WARM_UP_STEPS = 2


@dataclass
class Measurement:
    # Of each timed step, on the slower rank.
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds)

    def speed_against(self, seconds: Sequence[float]) -> float:
        """The median of the turns' ratios."""
        return statistics.median(theirs / own for theirs, own in zip(seconds, self.seconds, strict=True))


@dataclass
class Race:
    systems: dict[str, Measurement]
    # Library -> a rank's FLOP/s in each turn.
    gemm_rates: dict[str, list[float]] = field(default_factory=dict)

    def floor_seconds(self, workload: Workload) -> list[float]:
        """In each turn."""
        return [workload.matmul_flops() / max(rates) for rates in zip(*self.gemm_rates.values(), strict=True)]

    def best(self, prefix: str) -> Measurement | None:
        """The fastest of the systems whose names start so."""
        results = (result for name, result in self.systems.items() if name.startswith(prefix))
        return min(results, key=lambda result: result.step_seconds, default=None)


class _Rank:
    """What a process keeps between its turns."""

    idle_bytes: int
    workload: Workload
    step: Step


def _start(rank: int, workload: Workload, system: System) -> None:
    _Rank.idle_bytes, _Rank.workload = memory_bytes("VmRSS"), workload
    _Rank.step = system(workload, workload.model(), workload.batch(0, rank))


def _take_step(rank: int, number: int) -> tuple[float, float, int]:
    batch = _Rank.workload.batch(number, rank)
    distributed.barrier()
    start = time.perf_counter()
    loss = _Rank.step(batch)
    return time.perf_counter() - start, loss, memory_bytes("VmHWM") - _Rank.idle_bytes


def run_race(
    workload: Workload, systems: Mapping[str, System], steps: int, ranks: int = RANKS, threads: int = 1
) -> Race:
    """Each system has processes of its own, and so have the GEMM libraries, which start each turn."""
    race = Race({name: Measurement() for name in systems})
    with ExitStack() as stack:
        libraries = stack.enter_context(Job(ranks, threads))
        jobs = {name: stack.enter_context(Job(ranks, threads)) for name in systems}
        for name, job in jobs.items():
            job.run(_start, workload, systems[name])
        for turn, number in enumerate(batch_numbers(WARM_UP_STEPS + steps)):
            is_timed = turn >= WARM_UP_STEPS
            of_ranks = libraries.run(gemm_rates, workload.bf16)
            for library in of_ranks[0] if is_timed else ():
                race.gemm_rates.setdefault(library, []).append(statistics.fmean(each[library] for each in of_ranks))
            for name, job in jobs.items():
                seconds, losses, peaks = zip(*job.run(_take_step, number), strict=True)
                result = race.systems[name]
                result.seconds += [max(seconds)] if is_timed else []
                result.losses.append(statistics.fmean(losses))
                result.peak_bytes = max(peaks)
                print(f"{name}: {max(seconds):.3f} s", end="; ", file=sys.stderr)
            print(file=sys.stderr)
    reference = next((name for name in systems if not name.startswith("fsdpc")), next(iter(systems)))
    losses_of = {name: result.losses for name, result in race.systems.items()}
    check_learning(losses_of, reference, BF16 if workload.bf16 else FP32)
    return race
