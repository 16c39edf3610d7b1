"""The models and batches that every benchmark uses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM
from transformers.pytorch_utils import Conv1D

RANKS = 2
SEQUENCE_LENGTH = 256
MIN_DOCUMENT, MAX_DOCUMENT = 32, 512


def llama() -> nn.Module:
    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    model: nn.Module = LlamaForCausalLM(config)
    return model


def gpt2() -> nn.Module:
    model: nn.Module = GPT2LMHeadModel(
        GPT2Config(n_layer=6, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
    )
    return model


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    vocabulary: int
    tokens_per_rank: int

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.make_model().train()

    def batch(self, step: int, rank: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(step * RANKS + rank)
        shape = (self.tokens_per_rank // SEQUENCE_LENGTH, SEQUENCE_LENGTH)
        ids = torch.randint(self.vocabulary, shape, generator=generator)
        return {"input_ids": ids, "labels": ids}

    def matmul_flops(self) -> int:
        """Of one rank's step, in the linear layers alone."""
        with torch.device("meta"):
            layers = [m for m in self.make_model().modules() if isinstance(m, nn.Linear | Conv1D)]
        return 6 * sum(int(layer.weight.numel()) for layer in layers) * self.tokens_per_rank


class PackedWorkload(Workload):
    """A rank's batch is one row of documents, which Transformers keeps apart by their positions."""

    def batch(self, step: int, rank: int) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(step * RANKS + rank)
        lengths, rest = [], self.tokens_per_rank
        while rest > MAX_DOCUMENT:
            longest = min(MAX_DOCUMENT, rest - MIN_DOCUMENT)
            lengths.append(int(torch.randint(MIN_DOCUMENT, longest + 1, (), generator=generator)))
            rest -= lengths[-1]
        positions = torch.cat([torch.arange(length) for length in (*lengths, rest)])[None]
        ids = torch.randint(self.vocabulary, positions.shape, generator=generator)
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


WORKLOADS = {
    "llama-256": Workload(llama, 8192, 256),
    "llama-1024": Workload(llama, 8192, 1024),
    "gpt2-256": Workload(gpt2, 50257, 256),
    "packed-2048": PackedWorkload(llama, 8192, 2048),
}
