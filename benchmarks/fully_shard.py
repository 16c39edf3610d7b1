"""Runs one script with FSDP2's `fully_shard` and with fsdpc's, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence

from torch import Tensor, nn
from torch.distributed import fsdp

import fsdpc
from gemm_rate import gemm_rates
from harness import describe_machine, on_ranks
from step import measure, table
from systems import Batch, Step, System, adamw, eager_step, shard_with_fsdp2
from workloads import WORKLOADS

WORKLOAD = "llama-1024"
MAX_GRAD_NORM = 1.0
# Whether each is in bf16, and whether its blocks branch on their data.
RACES = {"llama-1024-bf16": (True, False), "llama-1024-fp32": (False, False), "llama-1024-fallback": (False, True)}


def _check_input(_block: nn.Module, inputs: Sequence[Tensor]) -> None:
    if not inputs[0][0, 0].isfinite().all():
        raise FloatingPointError("a block's input is not finite")


def _script(model: nn.Module, _example: Batch, system: str, bf16: bool, branches: bool) -> Step:
    for block in next(module for module in model.modules() if isinstance(module, nn.ModuleList)) if branches else ():
        block.register_forward_pre_hook(_check_input)
    gemm = "aten" if system == "fsdpc-aten-gemm" else "onednn"
    shard = functools.partial(fsdpc.fully_shard, gemm=gemm) if system.startswith("fsdpc") else fsdp.fully_shard
    shard_with_fsdp2(model, system == "fsdp2-compiled", bf16, shard)
    return eager_step(model, adamw(model), MAX_GRAD_NORM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each round (default: 3)")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each system gets (default: 2)")
    options = parser.parse_args()
    if options.steps < 1 or options.rounds < 1:
        parser.error("--steps and --rounds must be at least 1")

    print(describe_machine())
    floor_seconds = WORKLOADS[WORKLOAD].matmul_flops() / max(on_ranks(1, gemm_rates)[0].values())
    for race in options.races:
        bf16, branches = RACES[race]
        names = ["fsdpc", "fsdp2"] if branches else ["fsdpc", "fsdpc-aten-gemm", "fsdp2", "fsdp2-compiled"]
        systems: dict[str, System] = {
            name: functools.partial(_script, system=name, bf16=bf16, branches=branches) for name in names
        }
        results = measure(WORKLOAD, systems, options.steps, options.rounds, bf16)
        print(f"\n`{race}` (matmul floor {floor_seconds:.3f} s)\n\n{table(results, floor_seconds)}", flush=True)


if __name__ == "__main__":
    main()
