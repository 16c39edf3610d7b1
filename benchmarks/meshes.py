"""Measures a rank's activations under each axis, or races the mesh "auto" against all others over a slow link."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import distributed

import fsdpc
from harness import describe_machine, memory_bytes, on_ranks
from link import Link, two_hosts
from systems import adamw
from workloads import llama

LONG, SHORT = 4096, 64
LINK_BYTES_PER_SECOND = 125e6
BUDGET = "6GiB"
LAYOUTS: dict[str, dict[str, Any]] = {
    "sharded": {},
    "replicated": {"strategy": "no_shard"},
    "tensor=2": {"mesh": {"tensor": 2}},
    "context=2": {"mesh": {"context": 2}},
    "expert=2": {"mesh": {"expert": 2}},
    "auto": {"mesh": "auto"},
}


def batch_of(samples: int, length: int, vocabulary: int, seed: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(vocabulary, (samples, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def peak_bytes(rank: int, mesh: dict[str, int], length: int) -> int:
    model: Any = llama()
    batch = batch_of(1, length, model.config.vocab_size, rank)
    # Clipping keeps the gradient shards, as a pool does anyway.
    trainer = fsdpc.Trainer(model, adamw(model), batch, mesh=mesh, max_grad_norm=1.0)
    # That forgets the peak of the start, at which a rank held the whole model.
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(2):
        trainer.step(batch)
    return memory_bytes("VmHWM")


def measure_activations() -> None:
    print(f"| Mesh | Peak at {LONG} tokens (MiB) | At {SHORT} | Difference | Against one rank |\n|---|--:|--:|--:|--:|")
    alone = 0
    for ranks, mesh in ((1, {}), (4, {"context": 4}), (4, {"tensor": 4})):
        long, short = (max(on_ranks(ranks, peak_bytes, mesh, length)) >> 20 for length in (LONG, SHORT))
        alone = alone or long - short
        print(
            f"| {mesh or 'one rank'} | {long} | {short} | {long - short} | {(long - short) / alone:.2f} |", flush=True
        )


@dataclass(frozen=True)
class Job:
    config: Any
    samples: int
    length: int
    busy_ranks: int = 2


def _sizes(hidden: int, intermediate: int, layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    return sizes | {
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": 2,
        "vocab_size": 2048,
        "use_cache": False,
    }


JOBS = {
    "Wide layers, few tokens": Job(transformers.LlamaConfig(**_sizes(1024, 4096, 2)), 1, 128),
    "One long sequence": Job(transformers.LlamaConfig(**_sizes(512, 1024, 2)), 1, 8192, busy_ranks=1),
    "32 experts": Job(transformers.MixtralConfig(**_sizes(256, 512, 2), num_local_experts=32), 4, 256),
    "Narrow layers, many tokens": Job(transformers.LlamaConfig(**_sizes(256, 704, 4)), 16, 256),
}


def trainer_for(job: Job, layout: str, machine: str, batch: dict[str, torch.Tensor]) -> fsdpc.Trainer:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(job.config).train()
    options: dict[str, Any] = {"memory_budget": BUDGET, "machine": machine, **LAYOUTS[layout]}
    return fsdpc.Trainer(model, adamw(model), batch, compiler_flags=[f"--busy-ranks={job.busy_ranks}"], **options)


def time_steps(job: Job, layouts: list[str], machine: str, steps: int) -> dict[str, Any]:
    """The layouts take turns at each step, so that a slow spell of the machine does not fall on one alone."""
    rank = distributed.get_rank()
    batch = batch_of(job.samples, job.length, job.config.vocab_size, rank)
    trainers = {layout: trainer_for(job, layout, machine, batch) for layout in layouts}
    seconds: dict[str, list[float]] = {layout: [] for layout in layouts}
    losses = {}
    for _ in range(1 + steps):
        for layout, trainer in trainers.items():
            distributed.barrier()
            start = time.perf_counter()
            losses[layout] = float(trainer.step([batch] * (rank < job.busy_ranks)).loss)
            seconds[layout].append(time.perf_counter() - start)
    plans = {layout: trainer.plan().data for layout, trainer in trainers.items()}
    return {
        layout: {
            "seconds": statistics.median(seconds[layout][1:]),
            "simulated": plan["simulated"]["step_seconds"],
            "loss": losses[layout],
            "chosen": plan["mesh"] or ("replicated" if plan["shards"] == 1 else "sharded"),
        }
        for layout, plan in plans.items()
    }


def as_rank(options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    job = JOBS[options.job]
    layouts = [each for each in LAYOUTS if each != "expert=2" or hasattr(job.config, "num_local_experts")]
    results = time_steps(job, layouts, options.machine, options.steps)
    distributed.destroy_process_group()
    return results


def race(link: Link, machine: Path, steps: int) -> None:
    link.slow_to(LINK_BYTES_PER_SECOND)
    print(link.run("-m", "fsdpc", "calibrate", "-o", str(machine))[0], file=sys.stderr)
    print(f"Measured (and simulated) seconds of a step, at {8 * LINK_BYTES_PER_SECOND / 1e9:g} Gbit/s\n")
    print(f"| Job | {' | '.join(LAYOUTS)} | Its choice | Against the best |\n|---|{'--:|' * len(LAYOUTS)}---|--:|")
    for name in JOBS:
        results = json.loads(link.run(__file__, "auto", f"--job={name}", f"--machine={machine}", f"--steps={steps}")[0])
        losses = [each["loss"] for each in results.values()]
        if max(losses) > min(losses) * (1 + 1e-3):
            sys.exit(f"the meshes end at different losses: {losses}")
        cells = (f"{r['seconds']:.2f} ({r['simulated']:.2f})" if (r := results.get(each)) else "" for each in LAYOUTS)
        auto, best = results["auto"], min(each["seconds"] for key, each in results.items() if key != "auto")
        print(f"| {name} | {' | '.join(cells)} | {auto['chosen']} | {auto['seconds'] / best:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("activations", "auto"), help="the latter needs root")
    parser.add_argument("--steps", type=int, default=11, help="timed steps of each mesh (default: 11)")
    for name in ("--job", "--machine"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.job:
        print(json.dumps(as_rank(options)))
        return
    print(describe_machine())
    if options.what == "activations":
        measure_activations()
        return
    if os.geteuid() != 0:
        sys.exit("network namespaces need root")
    with tempfile.TemporaryDirectory() as folder, two_hosts() as link:
        race(link, Path(folder) / "machine.json", options.steps)


if __name__ == "__main__":
    main()
