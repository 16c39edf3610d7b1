"""Trains under five memory budgets, beside the plans' predictions and beside FSDP2, and plots time against memory."""

from __future__ import annotations

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import distributed

import fsdpc
from harness import describe_machine, memory_bytes, on_ranks
from learning import FP32, Tolerance, batch_numbers, check_learning
from systems import adamw, eager_step, shard_with_fsdp2
from workloads import RANKS, WORKLOADS, Workload

WARM_UP_STEPS = 2
# Between the smallest budget and what an ample one is used for. Most changes near the smallest.
BUDGET_SHARES = (0, 0.1, 0.3, 0.6, 1)
AMPLE_BYTES = 2 << 30
TOLERANCE = Tolerance(loss=2e-5, fall=FP32.fall)
# The weights' distance from the oracle's, over how far those have moved.
MAX_WEIGHT_ERROR = 1e-3
PEERS = {"FSDP2": (False, False), "FSDP2, checkpointed": (False, True), "FSDP2, compiled": (True, False)}


@dataclass
class Run:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    losses: list[float] = field(default_factory=list)
    planned_bytes: int = 0
    simulated_seconds: float = math.nan
    repeated_calls: int = 0

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds)


def measure_rank(rank: int, name: str, system: int | str, machine: str, steps: int, weights: str) -> Run:
    """`system` is a budget or a peer."""
    idle = memory_bytes("VmRSS")
    workload, run, trainer = WORKLOADS[name], Run(), None
    model = workload.model()
    if isinstance(system, str):
        compiled, checkpointed = PEERS[system]
        if checkpointed:
            model.activation_checkpointing_enable()  # type: ignore[operator]
        shard_with_fsdp2(model, compiled)
        step = eager_step(model, adamw(model))
    else:
        trainer = fsdpc.Trainer(model, adamw(model), workload.batch(0, rank), memory_budget=system, machine=machine)
    for number, batch_number in enumerate(batch_numbers(WARM_UP_STEPS + steps)):
        batch = workload.batch(batch_number, rank)
        distributed.barrier()
        start = time.perf_counter()
        run.losses.append(step(batch) if trainer is None else float(trainer.step(batch).loss))
        run.seconds += [time.perf_counter() - start] * (number >= WARM_UP_STEPS)
    run.peak_bytes = memory_bytes("VmHWM") - idle
    if trainer is not None:
        plan = trainer.plan().data
        run.planned_bytes, run.repeated_calls = plan["memory"]["peak_bytes"], plan["repeated_calls"]
        run.simulated_seconds = plan["simulated"]["step_seconds"]
        if state := trainer.state_dict(rank0_only=True):
            torch.save(state, weights)
    return run


def find_budgets(rank: int, name: str, machine: str) -> list[int]:
    workload = WORKLOADS[name]
    model = workload.model()
    trainer = fsdpc.Trainer(model, adamw(model), workload.batch(0, rank), memory_budget=AMPLE_BYTES, machine=machine)
    memory = trainer.plan().data["memory"]
    least, most = memory["smallest_budget_bytes"], memory["peak_bytes"]
    return [least + int(share * (most - least)) for share in BUDGET_SHARES[:-1]] + [AMPLE_BYTES]


class Oracle:
    """One process of plain PyTorch, on the global batch."""

    def __init__(self, workload: Workload, steps: int) -> None:
        model = workload.model()
        self._start = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        step = eager_step(model, adamw(model))
        batches = ([workload.batch(number, rank) for rank in range(RANKS)] for number in batch_numbers(steps))
        self.losses = [step({key: torch.cat([each[key] for each in parts]) for key in parts[0]}) for parts in batches]
        self._end = model.state_dict()

    def distances(self, run: Run, weights: str) -> tuple[float, float]:
        """The largest relative difference in a loss, and that of the weights over how far they have moved."""

        def distance(state: dict[str, torch.Tensor]) -> float:
            return math.sqrt(sum(float((state[key] - end).square().sum()) for key, end in self._end.items()))

        losses = max(abs(own / other - 1) for own, other in zip(run.losses, self.losses, strict=True))
        return losses, distance(torch.load(weights)) / distance(self._start)


def plot(runs: dict[int | str, Run], title: str, path: Path) -> None:
    from matplotlib import pyplot  # Here, so that no rank has it in its memory.

    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    own = [run for system, run in runs.items() if isinstance(system, int)]
    axes.plot([r.peak_bytes / 2**20 for r in own], [r.step_seconds for r in own], "o-", label="fsdpc, measured")
    predicted = [r.planned_bytes / 2**20 for r in own], [r.simulated_seconds for r in own]
    axes.plot(*predicted, "x--", color="grey", label="fsdpc, planned and simulated")
    for peer, marker in zip(PEERS, "s^D", strict=True):
        axes.plot(runs[peer].peak_bytes / 2**20, runs[peer].step_seconds, marker, label=f"{peer}, measured")
    axes.set(xlabel="peak memory of a rank above idle (MiB)", ylabel="step (s)", title=title, xlim=0, ylim=0)
    axes.legend(loc="lower right", fontsize="small")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def print_table(runs: dict[int | str, Run]) -> None:
    least = min(runs[peer].peak_bytes for peer, (_, checkpointed) in PEERS.items() if not checkpointed)
    print("| Budget (MiB) | Repeated calls | Memory (MiB) | Planned / measured | Memory vs FSDP2 | Step (s)", end="")
    print(" | Simulated / measured |\n|---|--:|--:|--:|--:|--:|--:|")
    for system, run in runs.items():
        name, calls = (f"{system / 2**20:.0f}", run.repeated_calls) if isinstance(system, int) else (system, "")
        planned = run.planned_bytes / run.peak_bytes or math.nan
        memory = f"{run.peak_bytes / 2**20:.0f} | {planned:.3f} | {run.peak_bytes / least:.2f}"
        times = f"{run.step_seconds:.3f} | {run.simulated_seconds / run.step_seconds:.2f}"
        print(f"| {name} | {calls} | {memory} | {times} |".replace("nan", ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="llama-1024")
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each round (default: 4)")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each system gets (default: 2)")
    parser.add_argument("--plot", type=Path, help="write the picture here")
    options = parser.parse_args()
    if options.steps < 1 or options.rounds < 1:
        parser.error("--steps and --rounds must be at least 1")

    print(describe_machine())
    oracle, worst = Oracle(WORKLOADS[options.workload], WARM_UP_STEPS + options.steps), (0.0, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        machine, weights = f"{folder}/machine.json", f"{folder}/weights"
        calibrate = ["env", "OMP_NUM_THREADS=1", sys.executable, "-m", "fsdpc", "calibrate", f"--ranks={RANKS}"]
        subprocess.run([*calibrate, "-o", machine], check=True, stdout=sys.stderr)
        budgets = on_ranks(RANKS, find_budgets, options.workload, machine)[0]
        systems: list[int | str] = [*budgets, *PEERS]
        runs = {system: Run() for system in systems}
        for system in list(runs) * options.rounds:
            ranks = on_ranks(RANKS, measure_rank, options.workload, system, machine, options.steps, weights)
            run, earlier = ranks[0], runs[system]
            run.seconds = earlier.seconds + list(map(max, zip(*(rank.seconds for rank in ranks), strict=True)))
            run.peak_bytes = max(each.peak_bytes for each in (earlier, *ranks))
            runs[system] = run
            print(f"{system}: {run.step_seconds:.3f} s, {run.peak_bytes >> 20} MiB", file=sys.stderr)
            if isinstance(system, int):
                check_learning({"PyTorch": oracle.losses, f"a budget of {system}": run.losses}, "PyTorch", TOLERANCE)
                losses, moved = oracle.distances(run, weights)
                worst = max(worst[0], losses), max(worst[1], moved)
    print_table(runs)
    print(f"\nFrom the oracle, at most: {worst[0]:.1e} of a loss, and {worst[1]:.1e} of how far the weights moved.")
    if options.plot:
        plot(runs, f"{options.workload}, {RANKS} ranks", options.plot)
    if worst[1] > MAX_WEIGHT_ERROR or any(runs[budget].peak_bytes > budget for budget in budgets):
        sys.exit("a run left the oracle, or broke its budget")


if __name__ == "__main__":
    main()
