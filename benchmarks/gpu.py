"""Races fsdpc against FSDP2, eager and compiled, on a GPU.

All have bf16 parameters and activations, fp32 shards, and reduce gradients in fp32.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, distributed, nn, profiler
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fsdpc
from contest import ContestantError, results_of
from gpu_workloads import WORKLOADS, Batch, Workload
from harness import describe_machine
from learning import BF16, batch_numbers, check_learning, mean_over_ranks

Step = Callable[[Batch], Tensor]

TRAINERS, SCRIPTS, PEERS = ("fsdpc", "fsdpc-no-graphs"), ("fsdpc-fully_shard",), ("fsdp2", "fsdp2-compiled")
WARM_UP_STEPS, ROUNDS, STEPS_IN_ROUND, PROFILED_STEPS = 4, 5, 4, 2


@dataclass(frozen=True)
class Measurement:
    step_seconds: float
    # What the GPU has in use, with the caches and NCCL's buffers.
    used_bytes: int
    losses: list[float]
    machine: str


def adamw(model: nn.Module, workload: Workload, fused: bool = False) -> torch.optim.AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=workload.learning_rate, fused=fused)


def with_a_trainer(model: nn.Module, workload: Workload, graphs: bool, options: argparse.Namespace) -> Step:
    trainer = fsdpc.Trainer(
        model,
        adamw(model, workload),
        workload.batch(0),
        workload.loss,
        precision="bf16-params",
        max_grad_norm=workload.max_grad_norm,
        memory_budget=options.memory_budget,
        cuda_graphs=graphs,
        share_gpus=options.share_gpus,
        compiler_flags=options.compiler_flag,
    )
    return lambda batch: trainer.step(batch).loss


def with_a_script(
    model: nn.Module, workload: Workload, device: torch.device, system: str, options: argparse.Namespace
) -> Step:
    """One loop, under FSDP2's `fully_shard` or under ours."""
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    if system == "fsdp2-compiled":
        workload.compile_loss(model)
        for block in workload.blocks(model):
            block.compile()
    shard: Callable[..., object] = (
        fully_shard if system in PEERS else partial(fsdpc.fully_shard, share_gpus=options.share_gpus)
    )
    for module in (*workload.blocks(model), model):
        shard(module, mesh=mesh, mp_policy=policy)
    optimizer = adamw(model, workload, fused=True)

    def step(batch: Batch) -> Tensor:
        loss = workload.loss(model, {key: tensor.to(device, non_blocking=True) for key, tensor in batch.items()})
        loss.backward()
        if workload.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), workload.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def join(rank: int, ranks: int, store: str, system: str, options: argparse.Namespace) -> torch.device:
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # A trainer makes its own NCCL communicators, and needs only the group's store.
    uses_nccl = device.type == "cuda" and system not in TRAINERS
    if uses_nccl and options.share_gpus:
        # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0")
    distributed.init_process_group("nccl" if uses_nccl else "gloo", init_method=store, rank=rank, world_size=ranks)
    return device


def settle(device: torch.device) -> int:
    """Waits for the device, and returns the bytes that it has in use."""
    if device.type == "cpu":
        return 0
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def write_profile(step: Step, batch: Batch, device: torch.device, path: Path) -> None:
    """Writes a table of the kernels, and a trace for Perfetto."""
    is_gpu = device.type == "cuda"
    activities = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * is_gpu]
    with profiler.profile(activities=activities) as profile:
        for _ in range(PROFILED_STEPS):
            step(batch)
        settle(device)
    order = "self_device_time_total" if is_gpu else "self_cpu_time_total"
    table = profile.key_averages().table(sort_by=order, row_limit=80, max_name_column_width=120)
    path.with_suffix(".txt").write_text(f"The sums over {PROFILED_STEPS} steps\n{table}")
    profile.export_chrome_trace(str(path.with_suffix(".json.gz")))


def measure_rank(
    rank: int, ranks: int, store: str, system: str, options: argparse.Namespace
) -> Iterator[Measurement | str]:
    """Also yields the name of each phase as it begins."""
    device, workload = join(rank, ranks, store, system, options), WORKLOADS[options.size]
    idle = settle(device)
    torch.manual_seed(0)
    with device:
        model = workload.make_model().train()
    yield "set-up"
    if system in TRAINERS:
        step = with_a_trainer(model, workload, system == "fsdpc", options)
    else:
        step = with_a_script(model, workload, device, system, options)
    torch.cuda.empty_cache()

    seconds = []
    losses: list[Tensor] = []
    rounds = [WARM_UP_STEPS, *[STEPS_IN_ROUND] * ROUNDS]
    numbers = iter(batch_numbers(sum(rounds)))
    for number, steps in enumerate(rounds):
        if number < 2:
            yield "timed steps" if number else "warm-up"
        batches = [workload.batch(next(numbers) * ranks + rank) for _ in range(steps)]
        start = time.perf_counter()
        losses += map(step, batches)
        settle(device)
        seconds.append((time.perf_counter() - start) / steps)
    is_gpu = device.type == "cuda"
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}" if is_gpu else describe_machine()
    yield Measurement(statistics.median(seconds[1:]), settle(device) - idle, list(map(float, losses)), machine)

    if options.profile:
        yield "profile"
        write_profile(step, workload.batch(rank), device, options.profile / f"{options.size}-{system}-rank{rank}")
    yield "exit"
    distributed.destroy_process_group()


def step_seconds(ranks: list[Measurement]) -> float:
    return max(rank.step_seconds for rank in ranks)


def race(options: argparse.Namespace) -> tuple[dict[str, list[Measurement]], list[str]]:
    """Returns the measurements of each system's ranks, and the systems that failed, before or after those."""
    results, failed, systems = {}, [], list(options.systems)
    while systems:
        system, phase = systems.pop(0), "start"
        seconds = options.time_limit * (2 if system == "fsdp2-compiled" else 1)
        try:
            for ranks in results_of(measure_rank, options.ranks, seconds, system, options):
                if isinstance(ranks[0], str):
                    phase = ranks[0]
                    continue
                results[system], losses = ranks, mean_over_ranks(rank.losses for rank in ranks)
                figure = f"{step_seconds(ranks) * 1e3:.1f} ms a step, loss {losses[0]:.4f} to {losses[-1]:.4f}"
                print(f"{system}: {figure}", flush=True)
        except ContestantError as error:
            print(f"{system} failed in its {phase}: {error}", flush=True)
            failed.append(system)
        if system == "fsdpc" and system not in results and "fsdpc-no-graphs" not in options.systems:
            systems.append("fsdpc-no-graphs")
    return results, failed


def show(results: dict[str, list[Measurement]], options: argparse.Namespace) -> None:
    seconds = {system: step_seconds(ranks) for system, ranks in results.items()}
    peers = [system for system in PEERS if system in results]
    best = min(peers, key=seconds.__getitem__, default=None)
    print(f"{options.size} on {options.ranks} rank(s): {next(iter(results.values()))[0].machine}")
    print(f"| System | Step (ms) | Speed vs {best or 'FSDP2'} | GPU memory (MiB) |\n|---|--:|--:|--:|")
    for system, step in seconds.items():
        speed = f"{seconds[best] / step:.2f}" if best else "unknown"
        print(f"| {system} | {step * 1e3:.1f} | {speed} | {results[system][0].used_bytes >> 20} |", flush=True)
    losses = {system: mean_over_ranks(rank.losses for rank in ranks) for system, ranks in results.items()}
    check_learning(losses, (peers or list(results))[0], BF16)


def run(options: argparse.Namespace) -> list[str]:
    """Races on one workload, and returns what went wrong."""
    results, failed = race(options)
    faults = [f"error: {system} failed on {options.size}" for system in failed]
    try:
        if results:
            show(results, options)
    except SystemExit as mismatch:
        faults.append(f"{mismatch}, on {options.size}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--size", nargs="+", choices=WORKLOADS, default=["1b"], help="the workloads (default: 1b)")
    add("--ranks", type=int, default=1, help="each needs a GPU, unless they share (default: 1)")
    add("--share-gpus", action="store_true", help="lets ranks share a GPU; the times then say little")
    add("--systems", nargs="+", choices=TRAINERS + SCRIPTS + PEERS, default=["fsdpc", *PEERS], help="in this order")
    add(
        "--compiler-flag", action="append", default=[], metavar="FLAG", help="as in --compiler-flag=--disable=fuse-loss"
    )
    add("--memory-budget", metavar="SIZE", help="for our trainer, as in 24GiB")
    add("--time-limit", type=float, default=60, metavar="SECONDS", help="for each phase; doubled for torch.compile")
    add("--profile", type=Path, metavar="FOLDER", help="writes each system's kernel profile there")
    options = parser.parse_args()
    gpus = torch.cuda.device_count() if options.device == "cuda" else options.ranks
    if options.ranks < 1 or gpus < (1 if options.share_gpus else options.ranks):
        parser.error(f"--ranks is {options.ranks}, and this machine has {torch.cuda.device_count()} GPU(s)")
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

    faults = [fault for size in options.size for fault in run(argparse.Namespace(**vars(options) | {"size": size}))]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
