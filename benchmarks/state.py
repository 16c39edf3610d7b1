"""Measures the full optimizer state dict beside FSDP2's, and what a checkpoint costs training."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import fsdpc
from harness import describe_machine, on_ranks
from systems import adamw, eager_step, shard_with_fsdp2
from workloads import RANKS, WORKLOADS

WORKLOAD = WORKLOADS["llama-256"]
ROUNDS = 2
# Enough for a save in the background to end within them.
STEPS_BESIDE_A_SAVE = 6
STALL = "`save(wait=False)` returns"


def seconds_of(work: Callable[[], object]) -> float:
    distributed.barrier()
    start = time.perf_counter()
    result = work()
    distributed.barrier()
    seconds = time.perf_counter() - start
    del result
    return seconds


def start_fsdpc(rank: int, flags: Sequence[str] = ()) -> fsdpc.Trainer:
    model = WORKLOAD.model()
    trainer = fsdpc.Trainer(model, adamw(model), WORKLOAD.batch(0, rank), compiler_flags=flags)
    trainer.step(WORKLOAD.batch(0, rank))
    return trainer


def gather_with_fsdp2(rank: int) -> Callable[[], Any]:
    model = WORKLOAD.model()
    shard_with_fsdp2(model, compiled=False)
    optimizer = adamw(model)
    eager_step(model, optimizer)(WORKLOAD.batch(0, rank))
    return lambda: get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))


GATHERERS: dict[str, Callable[[int], Callable[[], Any]]] = {
    "fsdpc": lambda rank: start_fsdpc(rank).optimizer_state_dict,
    "fsdpc without the fusion pass": lambda rank: (
        start_fsdpc(rank, ["--fuse-state-gathers=false"]).optimizer_state_dict
    ),
    "FSDP2": gather_with_fsdp2,
}


def time_state_dicts(rank: int, system: str, repeats: int) -> tuple[list[float], int]:
    """The seconds of each call, and the elements that one returns."""
    gather = GATHERERS[system](rank)
    seconds = [seconds_of(gather) for _ in range(repeats)]
    return seconds, sum(tensor.numel() for state in gather()["state"].values() for tensor in state.values())


def state_dict_table(repeats: int) -> str:
    """Each system has processes of its own, because what one leaves in the heap changes the next one's speed."""
    runs: dict[str, list[list[float]]] = {system: [] for system in GATHERERS}
    sizes = set()
    for _ in range(ROUNDS):
        for system, of_system in runs.items():
            seconds, size = on_ranks(RANKS, time_state_dicts, system, repeats)[0]
            of_system.append(seconds)
            sizes.add(size)
    if len(sizes) != 1:
        sys.exit(f"the systems' state dicts differ in size: {sizes}")
    medians = {system: statistics.median(s for run in of_system for s in run) for system, of_system in runs.items()}
    lines = ["| Full optimizer state dict | Seconds | Speed vs FSDP2 | First call (s) |", "|---|--:|--:|--:|"]
    for system, median in medians.items():
        first = statistics.median(run[0] for run in runs[system])
        lines.append(f"| {system} | {median:.3f} | {medians['FSDP2'] / median:.2f} | {first:.3f} |")
    return "\n".join(lines)


def time_saves(rank: int, repeats: int, folder: str) -> dict[str, float]:
    trainer, batch = start_fsdpc(rank), WORKLOAD.batch(0, rank)

    def train() -> None:
        for _ in range(STEPS_BESIDE_A_SAVE):
            trainer.step(batch)
        trainer.wait_for_save()

    rounds = []
    for _ in range(repeats):
        alone = seconds_of(train)
        call = seconds_of(lambda: trainer.save(folder, keep=1, wait=False))
        rounds.append(
            {
                "A step": alone / STEPS_BESIDE_A_SAVE,
                STALL: call,
                "The same, plus what the next steps lose to the writer": call + seconds_of(train) - alone,
                "`save(wait=True)`": seconds_of(lambda: trainer.save(folder, keep=1)),
            }
        )
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    return {**medians, f"{STALL}, the first time": rounds[0][STALL]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="of which the median counts (default: 7)")
    parser.add_argument("--folder", help="where to save (default: the temporary folder)")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    print(describe_machine())
    print(f"\n{state_dict_table(options.repeats)}")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        saves = on_ranks(RANKS, time_saves, options.repeats, folder)[0]
    print("\n| Saving | Seconds | In steps |\n|---|--:|--:|")
    for name, seconds in saves.items():
        print(f"| {name} | {seconds:.3f} | {seconds / saves['A step']:.2f} |")


if __name__ == "__main__":
    main()
