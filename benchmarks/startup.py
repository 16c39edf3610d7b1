"""How long the first step takes from a cold cache and from a warm one, and how compile time grows with depth."""

from __future__ import annotations

import argparse
import os
import tempfile
import time

import torch
from torch import distributed
from transformers import LlamaConfig, LlamaForCausalLM

from harness import describe_machine, on_ranks
from systems import SYSTEMS, with_fsdpc
from workloads import RANKS, WORKLOADS


def first_step(rank: int, name: str, system: str) -> float:
    """From a built model to the first loss."""
    model, batch = WORKLOADS[name].model(), WORKLOADS[name].batch(0, rank)
    distributed.barrier()
    start = time.perf_counter()
    SYSTEMS[system](model, batch)(batch)
    return time.perf_counter() - start


def compile_times(_rank: int, depths: list[int]) -> list[float]:
    """Of a narrow Llama, so that capture and compilation are all that counts."""
    ids, seconds = torch.randint(512, (2, 64)), []
    for layers in [1, *depths]:
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=layers, use_cache=False, **sizes))
        start = time.perf_counter()
        with_fsdpc(model, {"input_ids": ids, "labels": ids})
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="llama-256")
    name = parser.parse_args().workload
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            FSDPC_CACHE_DIR=f"{folder}/fsdpc", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", TMPDIR=folder
        )
        print("| Until the first step ends | Cold cache (s) | Warm cache (s) |\n|---|--:|--:|")
        for system in ("fsdpc", "fsdp2-compiled"):
            print(
                f"| {system} |",
                *(f"{max(on_ranks(RANKS, first_step, name, system)):.1f} |" for _ in range(2)),
                flush=True,
            )
        print("\n| Layers | Capture and compilation (s) | For each layer (s) |\n|--:|--:|--:|")
        depths = [8, 20, 40, 80]
        for layers, seconds in zip(depths, on_ranks(1, compile_times, depths)[0], strict=True):
            print(f"| {layers} | {seconds:.1f} | {seconds / layers:.2f} |")


if __name__ == "__main__":
    main()
