"""Runs one script with FSDP2's `fully_shard` and with fsdpc's, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import dataclasses
import functools

from torch import nn
from torch.distributed import fsdp

import fsdpc
from harness import describe_machine
from race import run_race
from step import report
from systems import Batch, Step, System, adamw, eager_step, shard_with_fsdp2
from workloads import WORKLOADS, Workload

WORKLOAD = "llama-1024"
MAX_GRAD_NORM = 1.0
# Whether each is in bf16, and whether its modules run in PyTorch.
RACES = {"llama-1024-bf16": (True, False), "llama-1024-fp32": (False, False), "llama-1024-fallback": (False, True)}


def _script(workload: Workload, model: nn.Module, _example: Batch, system: str, falls_back: bool) -> Step:
    own = functools.partial(
        fsdpc.fully_shard, gemm="aten" if system == "fsdpc-aten-gemm" else "auto", compile=not falls_back
    )
    shard = own if system.startswith("fsdpc") else fsdp.fully_shard
    shard_with_fsdp2(model, system == "fsdp2-compiled", workload.bf16, shard)
    return eager_step(model, adamw(model), MAX_GRAD_NORM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each system (default: 5)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    print(describe_machine())
    for race in options.races:
        bf16, falls_back = RACES[race]
        names = ["fsdpc", "fsdp2"] if falls_back else ["fsdpc", "fsdpc-aten-gemm", "fsdp2", "fsdp2-compiled"]
        systems: dict[str, System] = {
            name: functools.partial(_script, system=name, falls_back=falls_back) for name in names
        }
        workload = dataclasses.replace(WORKLOADS[WORKLOAD], bf16=bf16)
        print(report(race, workload, run_race(workload, systems, options.steps)), flush=True)


if __name__ == "__main__":
    main()
