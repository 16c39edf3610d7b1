"""Measures each rank's peak memory while a 1B-parameter Llama that was built on meta gets its values."""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fsdpc
from gpu_workloads import LLAMA_1B
from harness import describe_machine, memory_bytes, on_ranks

RANKS = 4


def blank_model() -> Any:
    """Its tied table alone is nearly a rank's shard."""
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**LLAMA_1B))


def write_files(_rank: int, folder: str) -> None:
    model = blank_model().bfloat16().to_empty(device="cpu")
    model.tie_weights()
    for parameter in model.parameters():
        parameter.data.fill_(0.01)
    model.save_pretrained(folder, max_shard_size="1GB")


def start(_rank: int, options: dict[str, Any]) -> tuple[int, int]:
    """The peak above idle, and the shard's bytes."""
    idle = memory_bytes("VmRSS")
    model, ids = blank_model(), torch.zeros(1, 256, dtype=torch.int64)
    trainer = fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), {"input_ids": ids, "labels": ids}, **options)
    parts = {part.data_ptr(): part.nbytes for part in trainer.sharded_state_dict().values()}
    return memory_bytes("VmHWM") - idle, sum(parts.values())


def main() -> None:
    argparse.ArgumentParser(prog="tools/dev bench load", description=__doc__).parse_args()
    print(f"{describe_machine()}; {sum(p.numel() for p in blank_model().parameters())} parameters\n")
    print("| Values from | Shard (MiB) | Peak above idle (MiB) | Peak / shard |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(1, write_files, folder)
        for label, options in (("`weights=`", {"weights": folder}), ("`init=True`", {"init": True})):
            peak, shard = max(on_ranks(RANKS, start, options), key=lambda each: each[0] / each[1])
            print(f"| {label} | {shard >> 20} | {peak >> 20} | {peak / shard:.2f} |", flush=True)


if __name__ == "__main__":
    main()
