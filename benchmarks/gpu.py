"""Races fsdpc against FSDP2, eager and compiled, on a Llama in bf16. It needs no transformers."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fsdpc
from harness import describe_machine, on_ranks
from learning import BF16, batch_numbers, check_learning, mean_over_ranks
from plain_llama import Llama, Sizes

Batch = dict[str, Tensor]
Step = Callable[[Batch], Tensor]

# A model, and a rank's batch. The first has the shapes of Llama 3.2 1B.
WORKLOADS = {
    "1b": (Sizes(128256, 2048, 8192, 16, 32, 8), (2, 2048)),
    "tiny": (Sizes(512, 64, 128, 2, 4, 2), (2, 32)),
}
SYSTEMS = ("fsdpc", "fsdpc-no-graphs", "fsdp2", "fsdp2-compiled")
WARM_UP_STEPS, ROUNDS, STEPS_IN_ROUND = 4, 5, 4


@dataclass(frozen=True)
class Measurement:
    step_seconds: float
    # What the GPU has in use, with the caches and NCCL's buffers.
    used_bytes: int
    losses: list[float]


def batch_of(size: str, seed: int) -> Batch:
    sizes, (samples, length) = WORKLOADS[size]
    ids = torch.randint(sizes.vocabulary, (samples, length + 1), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids[:, :-1].contiguous(), "labels": ids[:, 1:].contiguous()}


def adamw(model: Llama, fused: bool = False) -> torch.optim.AdamW:
    # A narrower model needs a larger learning rate, or its loss would hardly fall by more than bf16's noise.
    return torch.optim.AdamW(model.parameters(), lr=1e-5 * 2048 / model.embedding.embedding_dim, fused=fused)


def with_fsdpc(model: Llama, example: Batch, graphs: bool) -> Step:
    trainer = fsdpc.Trainer(model, adamw(model), example, lambda m, b: m(**b), precision="bf16", cuda_graphs=graphs)
    return lambda batch: trainer.step(batch).loss


def with_fsdp2(model: Llama, device: torch.device, compiled: bool) -> Step:
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.blocks, model.loss) if compiled else ():
        module.compile()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = adamw(model, fused=True)

    def step(batch: Batch) -> Tensor:
        loss: Tensor = model(**{key: tensor.to(device, non_blocking=True) for key, tensor in batch.items()})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure_rank(rank: int, system: str, size: str, device_type: str) -> Measurement:
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")

    def settle() -> int:
        """Waits for the device, and returns the bytes that it has in use."""
        if device_type == "cpu":
            return 0
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return total - free

    idle = settle()
    torch.manual_seed(0)
    with device:
        model = Llama(WORKLOADS[size][0])
    if system.startswith("fsdpc"):
        step = with_fsdpc(model, batch_of(size, 0), graphs=system == "fsdpc")
    else:
        step = with_fsdp2(model, device, compiled=system == "fsdp2-compiled")
    torch.cuda.empty_cache()

    ranks, seconds = distributed.get_world_size(), []
    losses: list[Tensor] = []
    rounds = [WARM_UP_STEPS, *[STEPS_IN_ROUND] * ROUNDS]
    numbers = iter(batch_numbers(sum(rounds)))
    for steps in rounds:
        batches = [batch_of(size, next(numbers) * ranks + rank) for _ in range(steps)]
        start = time.perf_counter()
        losses += map(step, batches)
        settle()
        seconds.append((time.perf_counter() - start) / steps)
    return Measurement(statistics.median(seconds[1:]), settle() - idle, list(map(float, losses)))


def only_compile(size: str) -> None:
    """A trainer compiles before it looks for the weights."""
    with torch.device("meta"):
        model = Llama(WORKLOADS[size][0])
    try:
        with_fsdpc(model, batch_of(size, 0), graphs=True)
    except fsdpc.Error as error:
        if not any(reason in str(error) for reason in ("the model is on meta", "the plan needs")):
            raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--size", choices=WORKLOADS, default="1b")
    parser.add_argument("--ranks", type=int, default=1, help="each needs a GPU (default: 1)")
    parser.add_argument("--only-compile", action="store_true", help="for the GPU bundle")
    options = parser.parse_args()
    if options.only_compile:
        only_compile(options.size)
        return
    if options.ranks < 1 or (options.device == "cuda" and options.ranks > torch.cuda.device_count()):
        parser.error(f"--ranks is {options.ranks}, and this machine has {torch.cuda.device_count()} GPU(s)")

    results = {}
    for system in SYSTEMS:
        results[system] = on_ranks(
            options.ranks, measure_rank, system, options.size, options.device, device=options.device
        )
        print(system, results[system], file=sys.stderr, flush=True)
    losses = {system: mean_over_ranks(rank.losses for rank in ranks) for system, ranks in results.items()}
    check_learning(losses, "fsdp2", BF16)

    seconds = {system: max(rank.step_seconds for rank in ranks) for system, ranks in results.items()}
    best = min(seconds["fsdp2"], seconds["fsdp2-compiled"])
    machine = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}" if options.device == "cuda" else describe_machine()
    )
    print(f"{options.size} on {options.ranks} rank(s): {machine}")
    print("| System | Step (ms) | Speed vs best FSDP2 | GPU memory (MiB) |\n|---|--:|--:|--:|")
    for system, step in seconds.items():
        print(f"| {system} | {step * 1e3:.1f} | {best / step:.2f} | {results[system][0].used_bytes >> 20} |")


if __name__ == "__main__":
    main()
