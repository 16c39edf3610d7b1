"""Exports Llama 3 without any weights, so that fsdp-compile can plan it for a cluster."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fsdpc

SIZES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=2, help="in a rank's micro-batch (default: 2)")
    parser.add_argument("--length", type=int, default=8192, help="tokens in a sample (default: 8192)")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only an adapter, on a base in bf16")
    options = parser.parse_args()

    config = LlamaConfig(
        **SIZES[options.size],
        vocab_size=128256,
        num_key_value_heads=8,
        max_position_embeddings=options.length,
        rope_theta=500000.0,
        use_cache=False,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).train()
        if options.lora:
            import peft

            model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=options.lora, target_modules="all-linear"))
    tokens = torch.zeros(options.samples, options.length, dtype=torch.long)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-4)
    batch = {"input_ids": tokens, "labels": tokens}
    fsdpc.export(model, optimizer, batch, options.folder, precision="bf16", max_grad_norm=1.0)
    print(
        f"fsdp-compile {options.folder / 'model.mlir'} --world-size 64 --machine h100 --memory-budget 70GiB --plan-only"
    )


if __name__ == "__main__":
    main()
