"""Trains with a folder to offload to: within small budgets, and from an ample budget down to the smallest."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import fsdpc
from harness import describe_machine, memory_bytes, on_ranks
from systems import adamw
from workloads import SEQUENCE_LENGTH

MIB = 1 << 20
AMPLE_BYTES = 1 << 40
# Between the smallest budget and what an ample one is used for.
BUDGET_SHARES = (0.5, 0.15, 0.04, 0)
# Width, inner width, layers and vocabulary.
MODELS = {"91M": (512, 1408, 28, 8192), "324M": (1024, 2816, 28, 4096), "1B": (2048, 8192, 16, 32000)}
# By model: ranks, and their budget in MiB.
FITS = {"324M": ((1, 1024), (2, 560)), "1B": ((1, 3072), (2, 1900))}
# Of fp32 weights and AdamW's two averages.
STATE_BYTES_PER_WEIGHT = 12
PEERS = {
    "DeepSpeed, nothing offloaded": (),
    "DeepSpeed, optimizer offloaded": ("optimizer",),
    "DeepSpeed, all offloaded": ("optimizer", "param"),
}


@dataclass(frozen=True)
class Job:
    model: str
    ranks: int
    tokens: int
    clips: bool
    steps: int
    budget: int = AMPLE_BYTES
    folder: str | None = None
    machine: str = "cpu"

    def build(self) -> torch.nn.Module:
        width, inner, layers, vocabulary = MODELS[self.model]
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
        heads = {"num_attention_heads": width // 64, "num_key_value_heads": 4}
        model: torch.nn.Module = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes, **heads))
        return model.train()

    def batch(self, step: int, rank: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(step * self.ranks + rank)
        ids = torch.randint(
            MODELS[self.model][3], (self.tokens // SEQUENCE_LENGTH, SEQUENCE_LENGTH), generator=generator
        )
        return {"input_ids": ids, "labels": ids}


@dataclass
class Run:
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    state_bytes: int = 0
    # In a step, as the system counts them.
    read_bytes: int = 0
    written_bytes: int = 0
    plan: dict[str, int] = field(default_factory=dict)
    simulated_seconds: float = 0

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds)


def disk_traffic() -> tuple[int, int]:
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["read_bytes"]), int(counts["write_bytes"])


def measure_rank(rank: int, job: Job) -> Run:
    """The first step is not timed."""
    idle, run = memory_bytes("VmRSS"), Run()
    with torch.device("meta"):
        model = job.build()
    run.state_bytes = STATE_BYTES_PER_WEIGHT * sum(each.numel() for each in model.parameters()) // job.ranks
    trainer = fsdpc.Trainer(
        model,
        adamw(model),
        job.batch(0, rank),
        init=True,
        max_grad_norm=1.0 if job.clips else None,
        memory_budget=job.budget,
        offload_to=job.folder,
        machine=job.machine,
    )
    for step in range(1 + job.steps):
        distributed.barrier()
        start, (read, written) = time.perf_counter(), disk_traffic()
        run.losses.append(float(trainer.step(job.batch(step, rank)).loss))
        run.seconds += [time.perf_counter() - start] * (step > 0)
        run.read_bytes, run.written_bytes = disk_traffic()[0] - read, disk_traffic()[1] - written
    run.peak_bytes, plan = memory_bytes("VmHWM") - idle, trainer.plan().data
    run.plan = plan["memory"] | {"on_disk": sum(plan["offloaded"]["disk"].values()), "repeats": plan["repeated_calls"]}
    run.simulated_seconds = plan["simulated"]["step_seconds"]
    return run


def slowest(ranks: list[Run]) -> Run:
    seconds = list(map(max, zip(*(rank.seconds for rank in ranks), strict=True)))
    return replace(ranks[0], seconds=seconds, peak_bytes=max(rank.peak_bytes for rank in ranks))


def measure(job: Job, reference: Run | None = None) -> Run:
    run = slowest(on_ranks(job.ranks, measure_rank, job))
    print(f"{job}: {run.step_seconds:.2f} s, {run.peak_bytes // MIB} MiB", file=sys.stderr)
    if run.peak_bytes > job.budget:
        sys.exit(f"the run took {run.peak_bytes} bytes, and broke its budget")
    if reference and run.losses != reference.losses:
        sys.exit(f"the losses are {run.losses}, but {reference.losses} without offloading")
    return run


def fit(folder: str, models: list[str]) -> None:
    print("| Model | Ranks | Weights and state of a rank (MiB) | Budget (MiB) | Memory (MiB) | Step (s) | Losses |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for model, (ranks, budget) in ((name, each) for name in models for each in FITS[name]):
        job = Job(model, ranks, SEQUENCE_LENGTH, clips=True, steps=2)
        # The 1B model takes 18 GiB, so even its reference offloads a little.
        ample = replace(job, budget=(15 << 30) // ranks, folder=folder) if model == "1B" else job
        run = measure(replace(job, budget=budget * MIB, folder=folder), measure(ample))
        sizes = f"{run.state_bytes // MIB} | {budget} | {run.peak_bytes // MIB}"
        print(f"| {model} | {ranks} | {sizes} | {run.step_seconds:.1f} | identical |", flush=True)


def measure_deepspeed_rank(rank: int, job: Job, stores: tuple[str, ...]) -> Run:
    """ZeRO-Infinity, with the named stores on the disk."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(job.ranks))
    deepspeed = importlib.import_module("deepspeed")
    idle, run = memory_bytes("VmRSS"), Run()
    with tempfile.TemporaryDirectory(dir=job.folder) as folder, contextlib.redirect_stdout(sys.stderr):
        on_disk = {"device": "nvme", "nvme_path": folder}
        # The default buffers would take more memory than all of the model's state. Pipelined reads and writes, more
        # threads for them, and larger groups all gave a slower step.
        offloading = {
            "optimizer": on_disk,
            "param": on_disk | {"max_in_cpu": 0, "buffer_size": 4_300_000, "buffer_count": 16},
        }
        stage_3 = {"stage": 3, "sub_group_size": 4_000_000, "reduce_bucket_size": 4_300_000}
        config = {
            "train_micro_batch_size_per_gpu": job.tokens // SEQUENCE_LENGTH,
            "gradient_clipping": float(job.clips),
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
            "zero_optimization": stage_3
            | {"stage3_prefetch_bucket_size": 3_000_000, "stage3_max_reuse_distance": 0}
            | {f"offload_{store}": offloading[store] for store in stores},
        }
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = job.build()
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        for step in range(1 + job.steps):
            distributed.barrier()
            start = time.perf_counter()
            engine.backward(engine(**job.batch(step, rank)).loss)
            engine.step()
            run.seconds += [time.perf_counter() - start] * (step > 0)
    return replace(run, peak_bytes=memory_bytes("VmHWM") - idle)


def measure_deepspeed(job: Job) -> dict[str, Run]:
    if not importlib.util.find_spec("deepspeed"):
        print("DeepSpeed is not installed")
        return {}
    return {name: slowest(on_ranks(job.ranks, measure_deepspeed_rank, job, stores)) for name, stores in PEERS.items()}


def with_fsdp2_offloading(_rank: int) -> str:
    """What becomes of FSDP2's policy on this machine."""
    layer = torch.nn.Linear(4, 4)
    try:
        fully_shard(layer, mesh=init_device_mesh("cpu", (1,)), offload_policy=CPUOffloadPolicy())
        layer(torch.ones(1, 4))
    except RuntimeError as error:
        return f"does not run here: {str(error).partition('.')[0]}"
    return "has no disk, and the host's memory is the CPU's own"


def plot(curves: dict[str, dict[int, Run]], peers: dict[str, Run], path: Path) -> None:
    from matplotlib import pyplot  # Here, so that no rank has it in its memory.

    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    for label, runs in curves.items():
        budgets = [min(budget, runs[AMPLE_BYTES].plan["peak_bytes"]) / MIB for budget in runs]
        axes.plot(budgets, [run.step_seconds for run in runs.values()], "o-", label=f"fsdpc, {label}")
    for (name, run), marker in zip(peers.items(), "s^D", strict=False):
        axes.plot(run.peak_bytes / MIB, run.step_seconds, marker, label=name)
    axes.set(
        xlabel="memory of a rank above idle: our budget, or the peer's peak (MiB)", ylabel="step (s)", xlim=0, ylim=0
    )
    axes.legend(loc="lower right", fontsize="small")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def curve(job: Job, rounds: int) -> dict[int, Run]:
    """The budgets take turns, so that a slow spell of the machine does not fall on one alone."""
    runs = {AMPLE_BYTES: measure(job)}
    least, most = (runs[AMPLE_BYTES].plan[key] for key in ("smallest_budget_bytes", "peak_bytes"))
    budgets = [least + int(share * (most - least)) for share in BUDGET_SHARES]
    for budget in budgets + [AMPLE_BYTES, *budgets] * (rounds - 1):
        run = measure(replace(job, budget=budget), runs[AMPLE_BYTES])
        runs[budget] = replace(run, seconds=runs.get(budget, Run()).seconds + run.seconds)
    return runs


def print_curve(job: Job, runs: dict[int, Run]) -> None:
    disk, ample = json.loads(Path(job.machine).read_text())["disk"], runs[AMPLE_BYTES].step_seconds
    rates = disk["read_bytes_per_second"], disk["write_bytes_per_second"]
    print(f"\n{job.ranks} rank(s), {job.tokens} tokens each, {'with' if job.clips else 'without'} clipping;", end=" ")
    print(f"the disk reads {rates[0] / 1e9:.1f} GB/s and writes {rates[1] / 1e9:.1f} GB/s\n")
    print(
        "| Budget (MiB) | Memory (MiB) | On the disk (MiB) | Repeated calls | Transfers (s) | Step (s) | vs ample",
        end="",
    )
    print(" | Simulated / measured |\n|--:|--:|--:|--:|--:|--:|--:|--:|")
    for budget, run in runs.items():
        transfers = job.ranks * (run.read_bytes / rates[0] + run.written_bytes / rates[1])
        name = "ample" if budget == AMPLE_BYTES else budget // MIB
        sizes = f"{name} | {run.peak_bytes // MIB} | {run.plan['on_disk'] // MIB} | {run.plan['repeats']}"
        times = f"{transfers:.2f} | {run.step_seconds:.2f} | {run.step_seconds / ample:.2f}"
        print(f"| {sizes} | {times} | {run.simulated_seconds / run.step_seconds:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("what", choices=("fit", "curve"), help="large models in small budgets, or step time against the budget")
    add("--folder", default=".", help="on the disk to offload to (default: this one)")
    add("--models", nargs="+", choices=FITS, default=list(FITS), help="that are to fit (default: all)")
    add("--ranks", type=int, default=1, help="for the curve (default: 1)")
    add("--tokens", type=int, default=512, help=f"of each rank, in samples of {SEQUENCE_LENGTH} (default: 512)")
    add("--clipping", nargs="+", choices=("off", "on"), default=["off", "on"], help="a curve for each")
    add("--steps", type=int, default=3, help="timed steps in each round (default: 3)")
    add("--rounds", type=int, default=2, help="turns that each budget gets (default: 2)")
    add("--plot", type=Path, help="write the picture here")
    options = parser.parse_args()
    if min(options.steps, options.rounds, options.ranks, options.tokens // SEQUENCE_LENGTH) < 1:
        parser.error(f"--steps, --rounds and --ranks must be at least 1, and --tokens {SEQUENCE_LENGTH}")

    print(describe_machine())
    if options.what == "fit":
        fit(options.folder, options.models)
        return
    print("FSDP2's CPUOffloadPolicy", on_ranks(1, with_fsdp2_offloading)[0])
    curves = {}
    with tempfile.NamedTemporaryFile(suffix=".json") as machine:
        calibrate = [sys.executable, "-m", "fsdpc", "calibrate", f"--ranks={options.ranks}", "-o", machine.name]
        subprocess.run(
            ["env", "OMP_NUM_THREADS=1", *calibrate, "--offload-to", options.folder], check=True, stdout=sys.stderr
        )
        for clipping in options.clipping:
            job = Job("91M", options.ranks, options.tokens, clipping == "on", options.steps)
            job = replace(job, folder=options.folder, machine=machine.name)
            curves[f"clipping {clipping}"] = runs = curve(job, options.rounds)
            print_curve(job, runs)
    peers = measure_deepspeed(job)
    for name, run in peers.items():
        print(f"| {name} | {run.peak_bytes // MIB} | | | | {run.step_seconds:.2f} | | |")
    if options.plot:
        plot(curves, peers, options.plot)


if __name__ == "__main__":
    main()
