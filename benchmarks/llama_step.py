"""One layer of Hugging Face's Llama at a real model's width, compiled for CUDA. No weight is ever allocated."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fsdpc
from fused_step import FusedStep, Op, evaluate
from sass import Launch

# The hidden and intermediate sizes, and the heads of queries and of keys, of Llama 3.2 1B and Llama 3.1 8B.
MODELS = {"1B": (2048, 8192, 32, 8), "8B": (4096, 14336, 32, 8)}
SAMPLES, LENGTH = 2, 2048


def llama_step(name: str, folder: Path, precision: str = "bf16-params") -> FusedStep:
    hidden, intermediate, heads, key_heads = MODELS[name]
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        use_cache=False,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    ids = torch.zeros(SAMPLES, LENGTH, dtype=torch.int64)
    batch = {"input_ids": ids, "labels": ids}
    fsdpc.export(model, torch.optim.AdamW(model.parameters()), batch, folder, precision=precision)
    return FusedStep(folder, precision)


def launch_of(step: FusedStep, call: Op) -> Launch:
    """Of the largest batch. Only a kernel with column sums has a loop here, in which its teams share the rows."""
    kernel, blocks, threads, *_ = evaluate(call.operands.removeprefix('"fsdpc.kernel"'), [SAMPLES], defaultdict(int))
    teams = step.tiling_of(kernel)["teams"]
    return Launch(step.ptx, kernel, blocks * threads, [SAMPLES * LENGTH / teams] if teams else [])
