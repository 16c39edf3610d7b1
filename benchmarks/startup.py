"""How long the first step takes from a cold cache and from a warm one, and how that grows with depth."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import tempfile
import time
from unittest import mock

from torch import distributed, nn
from transformers import LlamaConfig, LlamaForCausalLM

from harness import describe_machine, on_ranks
from systems import SYSTEMS
from workloads import RANKS, WORKLOADS, Workload

DEPTHS = (8, 80)


def narrow_llama(layers: int) -> nn.Module:
    """It is so narrow that capture and compilation are all that counts."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    model: nn.Module = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=layers, use_cache=False, **sizes))
    return model


def first_steps(rank: int, workload: Workload, system: str) -> tuple[float, float]:
    """The seconds from a built model to the first loss, and those of the third step."""
    model, batch = workload.model(), workload.batch(0, rank)
    distributed.barrier()
    times = [time.perf_counter()]
    step = SYSTEMS[system](workload, model, batch)
    for _ in range(3):
        step(batch)
        times.append(time.perf_counter())
    return times[1] - times[0], times[3] - times[2]


def cold_and_warm(workload: Workload, system: str) -> tuple[float, float, float]:
    """The first loss of two jobs that start with empty caches, and the second job's third step."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"FSDPC_CACHE_DIR": f"{folder}/fsdpc", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        with mock.patch.dict(os.environ, caches, TMPDIR=folder):
            (cold, _), (warm, later) = (max(on_ranks(RANKS, first_steps, workload, system)) for _ in range(2))
    return cold, warm, later


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="llama-256")
    parser.add_argument("--rounds", type=int, default=3, help="the rows take turns, and give their medians")
    arguments = parser.parse_args()
    name = arguments.workload
    rows = [(f"`{name}`", WORKLOADS[name], system) for system in ("fsdpc", "fsdp2-compiled")]
    rows += [
        (f"{depth} layers", Workload(functools.partial(narrow_llama, depth), 512, 256), "fsdpc") for depth in DEPTHS
    ]
    print(describe_machine())
    print("| Model | System | Cold cache (s) | Warm cache (s) | A later step (s) |\n|---|---|--:|--:|--:|")
    rounds = [[cold_and_warm(workload, system) for _, workload, system in rows] for _ in range(arguments.rounds)]
    for (title, _, system), times in zip(rows, zip(*rounds, strict=True), strict=True):
        medians = " | ".join(f"{statistics.median(each):.2f}" for each in zip(*times, strict=True))
        print(f"| {title} | {system} | {medians} |")


if __name__ == "__main__":
    main()
